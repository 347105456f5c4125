"""`edgefleet deploy`: build for the fleet's own targets, publish and roll out."""

from contextlib import redirect_stdout
from pathlib import Path
from sys import stderr
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from edgefleet.cli import passphrases
from edgefleet.cli.comparison_view import show_comparison
from edgefleet.cli.console import JsonFlag, YesFlag, confirm, err
from edgefleet.cli.login import connect
from edgefleet.cli.options import AllowPickle, Experiment, KeyFiles, PassphraseFile, Timeout, Wait
from edgefleet.cli.plan import optional_seconds, with_plan
from edgefleet.cli.rollout import finish
from edgefleet.cli.rollout_view import show_preview
from edgefleet.cli.site_comparison import tell, where_possible
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.comparison import ChangesError, refusal
from edgefleet_ota.comparison.sites import FieldScores, with_field
from edgefleet_ota.release import read_release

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
    passphrase_file: PassphraseFile = None,
    wait: Wait = False,
    timeout: Timeout = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Build a model for the fleet's hardware, compare it, publish it, and roll it out."""
    from edgefleet.cli.build_view import show_report, watching
    from edgefleet.fleet_targets import choose_targets, describe_spec
    from edgefleet.samples.building import build, compare_releases
    from edgefleet.samples.sites import download

    client, patience = connect(), optional_seconds(timeout)
    passphrase = passphrases.for_keys(keys, passphrase_file)  # Now, not after the build.
    name, version, runtime = describe_spec(spec)
    hardware = client.hardware(plan["select"], plan["group"])
    folder = out or spec.parent / "releases" / f"{name}-{version}"
    earlier = [
        it["version"] for it in client.releases() if it["name"] == name and it["version"] != version
    ]
    previous = next(filter(Path.is_dir, (folder.with_name(f"{name}-{it}") for it in earlier)), None)
    refused: set[str] = set()
    while refused.isdisjoint(targets := choose_targets(hardware, runtime, refused)):
        instead = f", without {', '.join(sorted(refused))}" if refused else ""
        err.print(f"Building for {', '.join(targets)}{instead}.")
        with watching() as watch:
            report = build(
                spec,
                targets,
                folder,
                client=client,
                previous=previous,
                allow_pickle=allow_pickle,
                mlflow=mlflow,
                progress=watch,
            )
        with redirect_stdout(stderr):
            show_report(report, folder)
        if report.passed:
            break
        refused |= {it.target for it in report.artifacts if it.status != "passed"}
    else:
        raise EdgefleetError("A target was refused, so nothing was published.")

    release = f"{name}:{version}"
    replaced = client.replaced_by(release, plan["select"], plan["group"])
    with TemporaryDirectory(prefix="edgefleet-") as scratch, watching() as watch:
        folders = [
            download(client, f"{name}:{it}", targets, Path(scratch), folder) for it in replaced
        ]
        found = compare_releases(
            spec,
            folder,
            folders,
            client=client,
            allow_pickle=allow_pickle,
            allow_code=allow_code,
            progress=watch,
        )
        by_site = _site_scores(client, name, folder, folders, allow_code)
    whole = list(map(with_field, found, by_site))
    why = refusal(name, whole, accept_size=plan["accept_size"])
    if why and not plan["accept_changes"]:
        with redirect_stdout(stderr):
            for comparison in whole:
                show_comparison(msgspec.to_builtins(comparison))
        raise ChangesError(f"{why} Nothing was published.")

    client.publish(folder, keys=keys or (), passphrase=passphrase)
    for comparison, scores in zip(found, by_site, strict=True):
        client.keep_comparison(name, comparison)
        if scores:
            client.keep_site_scores(f"{name}:{comparison.old}", release, scores)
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


def _site_scores(
    client: "Client", name: str, folder: Path, earlier: list[Path], allow_code: bool
) -> list[FieldScores | None]:
    """Scores the release against each earlier one, on the server's labelled samples."""
    from edgefleet.samples.sites import HeldOut

    found: list[FieldScores | None] = [None] * len(earlier)
    with where_possible():
        samples = HeldOut(client, name, tell) if earlier else None
        for at, old in enumerate(earlier):
            with where_possible():
                trusted = allow_code or _code_of(old) <= _code_of(folder)
                found[at] = samples.score(old, folder, allow_code=trusted) if samples else None
    return found


def _code_of(release: Path) -> set[str]:
    return {file.sha256 for it in read_release(release).values() for file in it.manifest.code}
