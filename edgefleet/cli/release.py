"""`edgefleet release`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from edgefleet.cli import passphrases
from edgefleet.cli.comparison_view import show_comparison, warn_of_contents
from edgefleet.cli.console import (
    JsonFlag,
    YesFlag,
    confirm,
    emit,
    err,
    local_time,
    print_table,
    say,
    size,
)
from edgefleet.cli.login import connect
from edgefleet.cli.options import (
    AcceptChanges,
    AcceptSize,
    AllowCode,
    GroupName,
    KeyFiles,
    PassphraseFile,
    ReleaseName,
    Select,
)
from edgefleet.cli.site_comparison import HELD, compare_with_replaced, tell, where_possible
from edgefleet.cli.timing_view import show_timing
from edgefleet_common.units import parse_choices, parse_pairs, parse_seconds
from edgefleet_ota.manifest import AGENT

app = typer.Typer(no_args_is_help=True, help="Publish, compare, export and withdraw releases.")


@app.command("pack-agent")
def pack(
    wheels: Annotated[
        list[Path], typer.Argument(help="Edgefleet's wheels and any new dependencies, or folders.")
    ],
    out: Annotated[Path, typer.Option("--out", "-o", help="A new folder for the release.")],
    as_json: JsonFlag = False,
) -> None:
    """Make a release of the agent itself, from wheels."""
    from edgefleet.agent_release import pack_agent

    manifests = pack_agent(wheels, out)
    artifacts = [
        {"target": it.platform, "wheels": len(it.wheels), "bytes": sum(f.size for f in it.wheels)}
        for it in manifests
    ]
    made = {"name": AGENT, "version": manifests[0].version, "artifacts": artifacts}
    note = f"Packed {_name(made)} for {_targets(made)}. Next: edgefleet release publish {out}"
    emit(made, as_json, lambda: say(note))


@app.command()
def publish(
    folder: Annotated[Path, typer.Argument(help="From `edgefleet build` or `pack-agent`.")],
    keys: KeyFiles = None,
    passphrase_file: PassphraseFile = None,
    restrict: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="The model, as `restrict` does.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Upload a release and have it signed."""
    passphrase = passphrases.for_keys(keys, passphrase_file)
    with err.status("Checking") as status:
        release = connect().publish(
            folder,
            keys=keys or (),
            passphrase=passphrase,
            restriction=parse_choices(restrict or ()),
            progress=lambda path: status.update(f"Uploading {path}"),
        )
    name = _name(release)
    note = f"Published {name} for {_targets(release)}. Next: edgefleet rollout start {name}"
    if release["restriction"]:
        note = f"{_where_it_may_go(release)}\n{note}"
    warn_of_contents(release)
    emit(release, as_json, lambda: say(note))


@app.command("list")
def list_releases(as_json: JsonFlag = False) -> None:
    """List the published releases."""
    releases = connect().releases()
    rows = [(_name(it), local_time(it["published"]), _state(it)) for it in releases]
    empty = "Nothing is published. See `edgefleet release publish`."
    emit(releases, as_json, lambda: print_table(("Release", "Published", "Targets"), rows, empty))


@app.command()
def show(release: ReleaseName, as_json: JsonFlag = False) -> None:
    """Show a release's artifacts, and how fast they were on each kind of hardware."""
    found = (client := connect()).release(release)
    found["timings"] = client.timings(release)
    columns: tuple[str, ...] = (
        "Target",
        "Precision",
        "Metric",
        "Score",
        "Drop",
        "Size",
        "Manifest",
    )
    rows: list[tuple[str, ...]] = [
        (
            it["target"],
            it["precision"],
            it["metric"],
            f"{it['score']:.1f}",
            f"{it['drop']:.1f}",
            size(it["bytes"]),
            it["manifest"][:12],
        )
        for it in filter(None, (*found["artifacts"], found["reserve"]))
    ]
    if found["name"] == AGENT:
        columns, rows = (columns[0], *columns[-2:]), [(it[0], *it[-2:]) for it in rows]

    def show_all() -> None:
        print_table(columns, rows)
        _show_program(found["artifacts"])
        for timing in found["timings"]:
            show_timing("On", timing)

    emit(found, as_json, show_all)
    warn_of_contents(found)


def _show_program(artifacts: list[dict[str, Any]]) -> None:
    if not (steps := artifacts[0].get("steps")):
        return
    say("")
    rows = [
        (it["target"], part["name"], part["task"], part["precision"], size(part["bytes"]))
        for it in artifacts
        for part in it["parts"]
    ]
    print_table(("Target", "Model", "Task", "Precision", "Size"), rows)
    say("")
    say(f"Steps: {'; '.join(steps)}.")


@app.command()
def compare(
    old: Annotated[str, typer.Argument(metavar="NAME:OLD")],
    new: Annotated[str, typer.Argument(metavar="NAME:NEW")],
    allow_code: AllowCode = False,
    as_json: JsonFlag = False,
) -> None:
    """Show how a release differs from another: its contract, spec, answers and score by site."""
    from edgefleet.samples.sites import compare_sites

    found = (client := connect()).compare_releases(old, new)
    with where_possible():
        found = compare_sites(client, old, new, allow_code=allow_code, progress=tell)

    def show_all() -> None:
        show_comparison(found)
        if found["refused"]:
            failed = {it["subject"] for it in found["checks"] if it["outcome"] == "fail"}
            flag = "--accept-size" if failed == {"size"} else "--accept-changes"
            say(f"{new} replaces {old} only with {flag}.")
        elif worse := [it["site"] for it in found["sites"] if it["verdict"] == "worse"]:
            say(f"It goes to {', '.join(dict.fromkeys(worse))} only with --accept-changes.")

    emit(found, as_json, show_all)


@app.command()
def export(
    release: ReleaseName,
    out: Annotated[Path, typer.Option("--out", "-o", help="The bundle to write.")],
    select: Select = None,
    group: GroupName = None,
    min_agreement: Annotated[
        float | None, typer.Option(help="Shadow the old release first, as 0.9.")
    ] = None,
    accept_changes: AcceptChanges = False,
    accept_size: AcceptSize = False,
    stop_then_start: Annotated[
        bool, typer.Option(help="Where both releases do not fit, stop the old one first.")
    ] = False,
    valid_for: Annotated[str, typer.Option(help="How long it may be installed.")] = "90d",
    unencrypted: Annotated[
        bool, typer.Option("--unencrypted", help="For agents of 0.1.0. Anyone can read it.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write one file that installs a release at a site with no network."""
    selector, seconds = parse_pairs(select or ()), parse_seconds(valid_for)
    warn_of_contents((client := connect()).release(release))
    plan = {"select": selector, "group": group, "accept_changes": accept_changes}
    compare_with_replaced(client, release, plan)
    made = client.export(
        release,
        out,
        select=selector,
        group=group,
        min_agreement=min_agreement,
        accept_changes=accept_changes,
        accept_size=accept_size,
        limits={"stop_then_start": stop_then_start},
        valid_seconds=seconds,
        unencrypted=unencrypted,
    )
    note = (
        f"Wrote {out} ({size(made['bytes'])}, {'un' * unencrypted}encrypted) for {made['devices']} "
        f"device{'s' * (made['devices'] > 1)}. On each, run: edgefleet-agent install FILE"
    )
    emit(made, as_json, lambda: say(note))
    if made["held"]:
        tell(f"It leaves out {made['held']} at sites where it is worse. See `release compare`.")
        raise typer.Exit(HELD)


@app.command()
def withdraw(
    release: ReleaseName,
    keys: KeyFiles = None,
    passphrase_file: PassphraseFile = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Take a release out of use for good."""
    client = connect()
    client.release(release)
    confirm(f"Every device leaves {release}, and it can never be installed again.", yes)
    passphrase = passphrases.for_keys(keys, passphrase_file)
    done = client.withdraw(release, keys=keys or (), passphrase=passphrase)
    note = f"Withdrew {release}. A device with nothing earlier keeps serving, and raises an alert."
    emit(done, as_json, lambda: say(note))


@app.command()
def restrict(
    release: Annotated[str, typer.Argument(metavar="NAME", help="A model, or a release of it.")],
    labels: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=A,B", help="None lifts it.")
    ] = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Allow every version of a model only on devices that an operator has labelled so."""
    model = release.partition(":")[0]
    if not labels:
        confirm(f"Any device may then get any version of {model}.", yes)
    done = connect().restrict(release, parse_choices(labels or ()))
    emit(done, as_json, lambda: say(_where_it_may_go(done)))


@app.command()
def collect(
    older_than: Annotated[str, typer.Option(help="Leave newer releases alone.")] = "30d",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete the releases that no device runs, may go back to, or may yet be sent."""
    client, seconds = connect(), parse_seconds(older_than)
    done = client.collect(older_than_seconds=seconds, dry_run=True)
    if done["releases"] and not dry_run:
        confirm(f"The files of {', '.join(done['releases'])} are deleted for good.", yes)
        done = client.collect(older_than_seconds=seconds)
    names = ", ".join(done["releases"]) or "none"
    note = f"{'Unused' if dry_run else 'Deleted'}: {names} ({size(done['bytes'])})."
    emit(done, as_json, lambda: say(note))


def _state(release: dict[str, Any]) -> str:
    if release["withdrawn"] or release["collected"]:
        return "withdrawn" if release["withdrawn"] else "collected"
    places = [f"only {key}={','.join(values)}" for key, values in release["restriction"].items()]
    samples = {True: ["real samples"], None: ["may carry samples"]}.get(
        release["carries_samples"], []
    )
    return "; ".join([_targets(release), *places, *samples])


def _where_it_may_go(model: dict[str, Any]) -> str:
    places = [f"{key}={','.join(values)}" for key, values in model["restriction"].items()]
    devices = f"only to devices with {' and '.join(places)}" if places else "to any device"
    return f"Every version of {model['name']} may go {devices}."


def _name(release: dict[str, Any]) -> str:
    return f"{release['name']}:{release['version']}"


def _targets(release: dict[str, Any]) -> str:
    return ", ".join(artifact["target"] for artifact in release["artifacts"])
