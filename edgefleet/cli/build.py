"""`edgefleet init` and `build`: from a model to a release on this machine."""

import re
from pathlib import Path
from typing import Annotated

import typer

from edgefleet.cli.console import JsonFlag, emit, err, out, printable
from edgefleet.cli.options import AllowPickle, Experiment
from edgefleet_common.errors import InputError

app = typer.Typer(no_args_is_help=True)


@app.command()
def init(
    model: Annotated[
        str, typer.Argument(help="A file or folder, hf://OWNER/REPO or models:/NAME/1.")
    ],
    spec: Annotated[Path, typer.Option("--out", help="The spec to write.")] = Path("model.toml"),
    data: Annotated[
        Path | None,
        typer.Option(help="Samples, best with labels, on which to try the usual settings."),
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(help="The names of the model's classes, one a line.")
    ] = None,
    allow_pickle: AllowPickle = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a commented spec from a model's graph and configuration, and from sample data."""
    from edgefleet.cli.build_view import watching
    from edgefleet_builder.spec.draft import write_draft

    with watching() as watch:
        draft = write_draft(
            model, spec, data=data, labels=labels, allow_pickle=allow_pickle, progress=watch
        )
    first = (
        f"Fill in {', '.join(draft.unset)}, which it could not tell" if draft.unset else "Check it"
    )
    advice = (
        f"Wrote {spec} for the task {draft.task}. "
        f"{first}{'' if data else ', add your data'}, and run `edgefleet build`."
    )
    if draft.unset and not data:
        advice += " With --data, `init` tries the usual settings on your samples."
    result = {"spec": str(spec), "task": draft.task, "unset": draft.unset}
    emit(result, as_json, lambda: out.print(printable(advice)))


@app.command(context_settings={"allow_extra_args": True})
def build(
    context: typer.Context,
    spec: Annotated[Path, typer.Argument(help="The model's spec, such as model.toml.")],
    targets: Annotated[
        list[str],
        typer.Option("--target", "-t", help="One or more targets, by name or as .toml profiles."),
    ],
    folder: Annotated[Path, typer.Option("--out", "-o", help="The release's folder.")],
    previous: Annotated[
        Path | None, typer.Option(help="An earlier release, whose recipes are tried first.")
    ] = None,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Ignore cached work.")] = False,
    allow_pickle: AllowPickle = False,
    mlflow: Experiment = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Build on a cluster: ray://HOST:10001.")
    ] = None,
    place: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TARGET:KEY=VALUE", help="A label that its Ray node needs. Repeatable."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Make an artifact for each target, within the accuracy budget."""
    from edgefleet.cli.build_view import show_report, watching
    from edgefleet.samples.building import build as build_release

    names = [name for word in (*targets, *context.args) for name in word.split(",") if name]
    with watching() as watch:
        report = build_release(
            spec,
            names,
            folder,
            previous=previous,
            rebuild=rebuild,
            allow_pickle=allow_pickle,
            mlflow=mlflow,
            progress=watch,
            ray=ray,
            place=_places(place or []),
        )
    emit(report, as_json, lambda: show_report(report, folder))
    if as_json:
        for remark in report.remarks:
            err.print(printable(remark))
    if not report.passed:
        raise typer.Exit(1)


def _places(words: list[str]) -> dict[str, dict[str, str]]:
    places: dict[str, dict[str, str]] = {}
    for word in words:
        if not (parts := re.fullmatch(r"([^:=]+):([^:=]+)=(.+)", word)):
            raise InputError(f"--place takes TARGET:KEY=VALUE, as jetson:gpu=yes, not {word!r}.")
        places.setdefault(parts[1], {})[parts[2]] = parts[3]
    return places
