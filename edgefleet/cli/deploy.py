"""`edgefleet deploy`: build for the fleet's own targets, publish and roll out."""

from contextlib import redirect_stdout
from pathlib import Path
from sys import stderr
from typing import Annotated, Any

import typer

from device_targets.errors import EdgefleetError
from edgefleet.cli.console import JsonFlag, YesFlag, confirm, err
from edgefleet.cli.login import connect
from edgefleet.cli.options import AllowPickle, Experiment, KeyFiles, Timeout, Wait
from edgefleet.cli.plan import optional_seconds, with_plan
from edgefleet.cli.rollout import finish
from edgefleet.cli.rollout_view import show_preview

app = typer.Typer()


@app.command()
@with_plan
def deploy(
    spec: Annotated[Path, typer.Argument(help="The model's spec, such as model.toml.")],
    plan: dict[str, Any],
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", help="Default: releases/NAME-VERSION beside the spec."),
    ] = None,
    allow_pickle: AllowPickle = False,
    mlflow: Experiment = None,
    keys: KeyFiles = None,
    wait: Wait = False,
    timeout: Timeout = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Build a model for the hardware that the fleet has, publish it, and roll it out."""
    from builder import build
    from edgefleet.cli.build_view import show_report, watching
    from edgefleet.fleet_targets import choose_targets, describe_spec

    client, patience = connect(), optional_seconds(timeout)
    name, version, runtime = describe_spec(spec)
    targets = choose_targets(client.hardware(plan["select"], plan["group"]), runtime)
    err.print(f"Building for {', '.join(targets)}.")
    folder = out or spec.parent / "releases" / f"{name}-{version}"
    earlier = [
        it["version"] for it in client.releases() if it["name"] == name and it["version"] != version
    ]
    previous = next(filter(Path.is_dir, (folder.with_name(f"{name}-{it}") for it in earlier)), None)
    with watching() as watch:
        report = build(
            spec,
            targets,
            folder,
            previous=previous,
            allow_pickle=allow_pickle,
            mlflow=mlflow,
            progress=watch,
        )
    with redirect_stdout(stderr):
        show_report(report, folder)
    if not report.passed:
        raise EdgefleetError("A target was refused, so nothing was published.")

    client.publish(folder, keys=keys or ())
    preview = client.preview_rollout(release := f"{name}:{version}", **plan)
    with redirect_stdout(stderr):
        show_preview(preview)
    confirm(f"{release} is published, and will go to those devices.", yes)
    finish(
        client,
        client.start_rollout(release, **plan),
        "completed" if wait else None,
        patience,
        as_json,
    )
