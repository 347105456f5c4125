"""`edgefleet init`, `build` and `run`: from a model to a release on this machine."""

import re
from pathlib import Path
from typing import Annotated

import typer

from device_targets.errors import InputError
from edgefleet.cli.console import JsonFlag, emit, err, out, print_table, printable

app = typer.Typer(no_args_is_help=True)


@app.command()
def init(
    model: Annotated[Path, typer.Argument(help="A .onnx or .tflite file.")],
    spec: Annotated[Path, typer.Option("--out", help="The spec to write.")] = Path("model.toml"),
    as_json: JsonFlag = False,
) -> None:
    """Write a commented spec from a model's own inputs and outputs."""
    from builder.spec.draft import write_draft

    task = write_draft(model, spec)
    advice = f"Wrote {spec} for a {task} model. Check it, add your data, and run `edgefleet build`."
    emit({"spec": str(spec), "task": task}, as_json, lambda: out.print(printable(advice)))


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
    from builder.release import build as build_release
    from edgefleet.cli.build_view import show_report, watching

    names = [name for word in (*targets, *context.args) for name in word.split(",") if name]
    with watching() as watch:
        report = build_release(
            spec,
            names,
            folder,
            previous=previous,
            rebuild=rebuild,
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


@app.command()
def run(
    release: Annotated[Path, typer.Argument(help="A release's folder.")],
    files: Annotated[list[str], typer.Argument(help="Pictures, or .npy or .npz files.")],
    target: Annotated[
        str | None, typer.Option("--target", "-t", help="By default, the best for this machine.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer for some files as a device would, on this machine's CPU if need be."""
    from edgefleet.pipeline import Pipeline

    pipeline = Pipeline.open(release, target)
    used = pipeline.execution
    where = "this CPU, as a stand-in" if used.stand_in else used.processor
    err.print(f"{pipeline.target}: {used.runtime} {used.runtime_version} on {where}")
    answers = {}
    for file in files:
        try:
            answers[file] = pipeline.predict(Path(file).read_bytes())
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}.") from error
        except InputError as error:
            raise InputError(f"{file}: {error}") from error

    def show() -> None:
        rows = []
        for file, predictions in answers.items():
            lines = [
                (p.label, f"{p.score:.3f}", " ".join(f"{n:.0f}" for n in p.box or p.shape or ()))
                for p in predictions
            ] or [("nothing found", "", "")]
            rows += [("" if i else file, *line) for i, line in enumerate(lines)]
        last = {"detection": "Box", "tensor": "Shape"}.get(pipeline.manifest.pipeline.task)
        columns = ["File", "Label", "Score", *filter(None, [last])]
        print_table(columns, [row[: len(columns)] for row in rows])

    emit([{"file": file, "predictions": answers[file]} for file in files], as_json, show)


def _places(words: list[str]) -> dict[str, dict[str, str]]:
    places: dict[str, dict[str, str]] = {}
    for word in words:
        if not (parts := re.fullmatch(r"([^:=]+):([^:=]+)=(.+)", word)):
            raise InputError(f"--place takes TARGET:KEY=VALUE, as jetson:gpu=yes, not {word!r}.")
        places.setdefault(parts[1], {})[parts[2]] = parts[3]
    return places
