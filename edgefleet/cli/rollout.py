"""`edgefleet rollout`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from edgefleet.cli.console import (
    JsonFlag,
    YesFlag,
    confirm,
    emit,
    err,
    local_time,
    print_table,
    printable,
    say,
    size,
)
from edgefleet.cli.login import connect
from edgefleet.cli.options import ReleaseName, Select
from ota.units import parse_bytes, parse_pairs, parse_seconds

if TYPE_CHECKING:
    from edgefleet.client import Client

app = typer.Typer(no_args_is_help=True, help="Take a release to devices, and back.")

Rollout = dict[str, Any]
RolloutId = Annotated[int, typer.Argument(metavar="ID")]
Wait = Annotated[bool, typer.Option("--wait", help="Follow it, and exit with 0 only on success.")]
Timeout = Annotated[str | None, typer.Option(help="Stop waiting after this long, as 10m.")]


def _limit(meaning: str) -> Any:
    return typer.Option(help=meaning, rich_help_panel="What each device holds the release to")


@app.command()
def start(
    release: ReleaseName,
    select: Select = None,
    waves: Annotated[
        str | None, typer.Option(help="How far each wave reaches, as 1,25%,100%.")
    ] = None,
    soak: Annotated[str | None, typer.Option(help="How long each wave rests, as 10m.")] = None,
    min_samples: Annotated[
        int | None, typer.Option(help="Requests that each target must answer in a wave.")
    ] = None,
    max_latency: Annotated[float | None, _limit("Milliseconds, at the 95th percentile.")] = None,
    max_memory: Annotated[str | None, _limit("For the model's worker, as 300M.")] = None,
    trial: Annotated[str | None, _limit("How long it is watched closely. Default: 10m.")] = None,
    load_timeout: Annotated[str | None, _limit("For building an engine. Default: 1h.")] = None,
    request_timeout: Annotated[str | None, _limit("Longer is a hang. Default: 30s.")] = None,
    wait: Wait = False,
    timeout: Timeout = None,
    _yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Start a rollout to the selected devices, or to all."""
    limits = {
        "latency_ms": max_latency,
        "memory_bytes": parse_bytes(max_memory) if max_memory else None,
        "trial_seconds": _seconds(trial),
        "load_seconds": _seconds(load_timeout),
        "request_seconds": _seconds(request_timeout),
    }
    client, patience = connect(), _seconds(timeout)
    rollout = client.start_rollout(
        release,
        select=parse_pairs(select or ()),
        waves=waves.split(",") if waves else None,
        soak_seconds=_seconds(soak),
        min_samples=min_samples,
        limits={name: value for name, value in limits.items() if value is not None},
    )
    _finish(client, rollout, "completed" if wait else None, patience, as_json)


@app.command()
def status(
    rollout_id: RolloutId,
    watch: Annotated[bool, typer.Option("--watch", help="Follow it until it stops.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a rollout, and where each device stands."""
    client = connect()
    rollout = client.rollout(rollout_id)
    rollout = _follow(client, rollout, None) if watch else rollout
    emit(rollout, as_json, lambda: _show(rollout))


@app.command("list")
def list_rollouts(as_json: JsonFlag = False) -> None:
    """List the rollouts, newest first."""
    rollouts = connect().rollouts()
    rows = [
        (
            it["id"],
            f"{it['model']}:{it['version']}",
            it["state"],
            _counts(it),
            local_time(it["created"]),
        )
        for it in rollouts
    ]
    columns = ("Rollout", "Release", "State", "Devices", "Started")
    empty = "No rollouts yet. See `edgefleet rollout start`."
    emit(rollouts, as_json, lambda: print_table(columns, rows, empty))


def _add_verb(verb: str, job: str, goal: str, consequence: str = "") -> None:
    def steer(
        rollout_id: RolloutId,
        wait: Wait = False,
        timeout: Timeout = None,
        yes: YesFlag = False,
        as_json: JsonFlag = False,
    ) -> None:
        client, patience = connect(), _seconds(timeout)
        if consequence:
            confirm(f"{_headline(client.rollout(rollout_id))} {consequence}", yes)
        rollout = client.steer_rollout(rollout_id, verb)
        _finish(client, rollout, goal if wait and goal != "paused" else None, patience, as_json)

    app.command(verb, help=job)(steer)


_add_verb("pause", "Start no more installs for now.", "paused")
_add_verb("resume", "Go on after a pause, or accept the failures that halted it.", "completed")
_add_verb("promote", "Pass the present wave without waiting.", "completed")
_add_verb("retry", "Try again where it failed.", "completed")
_add_verb("abort", "Stop for good.", "aborted", "Devices that have switched will keep it.")
_add_verb(
    "rollback",
    "Stop, and revert.",
    "rolled-back",
    "Each device will go back to what it had before.",
)


def _seconds(text: str | None) -> float | None:
    return None if text is None else parse_seconds(text)


def _finish(
    client: "Client", rollout: Rollout, goal: str | None, patience: float | None, as_json: bool
) -> None:
    """With a goal, wait for the end, and fail unless it is that."""
    rollout = _follow(client, rollout, patience) if goal else rollout
    emit(rollout, as_json, lambda: _show(rollout) if goal else say(_headline(rollout)))
    stuck = goal == "rolled-back" and rollout["counts"].get("failed")
    if goal and (rollout["state"] != goal or stuck):
        raise typer.Exit(1)


def _follow(client: "Client", rollout: Rollout, patience: float | None) -> Rollout:
    said = ""

    def tell(now: Rollout) -> None:
        nonlocal said
        if (line := printable(_headline(now))) != said:
            err.print(said := line, style="dim")

    return client.wait_for_rollout(rollout["id"], timeout_seconds=patience, progress=tell)


def _counts(rollout: Rollout) -> str:
    return ", ".join(f"{count} {step}" for step, count in rollout["counts"].items())


def _headline(rollout: Rollout) -> str:
    wave = f", wave {rollout['wave']} of {rollout['waves']}" if rollout["waves"] > 1 else ""
    return (
        f"Rollout {rollout['id']} of {rollout['model']}:{rollout['version']}: "
        f"{rollout['state']}{wave} ({_counts(rollout)}). {rollout['reason']}"
    ).strip()


def _show(rollout: Rollout) -> None:
    say(_headline(rollout))
    say("")
    rows = [
        (
            it["name"] + " (offline)" * (not it["online"]),
            it["wave"],
            it["target"] or "",
            it["state"],
            size(it["bytes_received"]),
            it["reason"],
        )
        for it in rollout["devices"]
    ]
    print_table(("Device", "Wave", "Target", "State", "Received", "Reason"), rows)
