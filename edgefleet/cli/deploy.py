"""`edgefleet deploy`: build for the fleet's own targets, publish and roll out."""

import shutil
from contextlib import redirect_stdout
from pathlib import Path
from sys import stderr
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from edgefleet.cli.comparison_view import show_comparison
from edgefleet.cli.console import JsonFlag, YesFlag, confirm, err
from edgefleet.cli.login import connect
from edgefleet.cli.options import AllowPickle, Experiment, KeyFiles, Timeout, Wait
from edgefleet.cli.plan import optional_seconds, with_plan
from edgefleet.cli.rollout import finish
from edgefleet.cli.rollout_view import show_preview
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.comparison import ChangesError, refusal

if TYPE_CHECKING:
    from edgefleet.client import Client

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
    allow_code: Annotated[
        bool, typer.Option("--allow-code", help="Run earlier releases' Python steps, to compare.")
    ] = False,
    mlflow: Experiment = None,
    keys: KeyFiles = None,
    wait: Wait = False,
    timeout: Timeout = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Build a model for the fleet's hardware, compare it, publish it, and roll it out."""
    from edgefleet.cli.build_view import show_report, watching
    from edgefleet.fleet_targets import choose_targets, describe_spec
    from edgefleet_builder import build
    from edgefleet_builder.comparison.releases import compare_releases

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

    release = f"{name}:{version}"
    replaced = client.replaced_by(release, plan["select"], plan["group"])
    with TemporaryDirectory(prefix="edgefleet-") as scratch, watching() as watch:
        folders = [_fetch(client, f"{name}:{it}", targets, folder, scratch) for it in replaced]
        found = compare_releases(
            spec, folder, folders, allow_pickle=allow_pickle, allow_code=allow_code, progress=watch
        )
    if not plan["accept_changes"] and (why := refusal(name, found)):
        with redirect_stdout(stderr):
            for comparison in found:
                show_comparison(msgspec.to_builtins(comparison))
        raise ChangesError(f"{why} Nothing was published.")

    client.publish(folder, keys=keys or ())
    for comparison in found:
        client.keep_comparison(name, comparison)
    preview = client.preview_rollout(release, **plan)
    with redirect_stdout(stderr):
        show_preview(preview)
    if confirm(f"{release} is published, and will go to those devices.", yes):
        plan = plan | {"as_previewed": preview["fingerprint"]}
    finish(
        client,
        client.start_rollout(release, **plan),
        "completed" if wait else None,
        patience,
        as_json,
    )


def _fetch(client: "Client", release: str, targets: list[str], beside: Path, scratch: str) -> Path:
    """Downloads one published artifact: of a target that is being built, or else the plainest."""
    offered = [artifact["target"] for artifact in client.release(release)["artifacts"]]
    target = next((it for it in reversed(offered) if it in targets), offered[-1])
    out = Path(scratch, name := release.replace(":", "-"))
    if (kept := beside.with_name(name) / target).is_dir():
        shutil.copytree(kept, out / target)
    client.download(release, out, [target])
    return out
