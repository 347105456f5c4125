"""`edgefleet rollout`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from edgefleet.cli import rollout_view as view
from edgefleet.cli.comparison_view import warn_of_contents
from edgefleet.cli.console import JsonFlag, YesFlag, confirm, emit, local_time, print_table
from edgefleet.cli.login import connect
from edgefleet.cli.options import ReleaseName, Timeout, Wait
from edgefleet.cli.plan import optional_seconds, with_plan
from edgefleet.cli.rollout_view import Rollout
from edgefleet.cli.site_comparison import HELD, compare_with_replaced

if TYPE_CHECKING:
    from edgefleet.client import Client

app = typer.Typer(no_args_is_help=True, help="Take a release to devices, and back.")

RolloutId = Annotated[int, typer.Argument(metavar="ID")]


@app.command()
@with_plan
def start(
    release: ReleaseName,
    plan: dict[str, Any],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show who would get what.")] = False,
    wait: Wait = False,
    timeout: Timeout = None,
    _yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Start a rollout to the selected devices, or to all."""
    client, patience = connect(), optional_seconds(timeout)
    compare_with_replaced(client, release, plan)
    if dry_run:
        preview = client.preview_rollout(release, **plan)
        emit(preview, as_json, lambda: view.show_preview(preview))
    else:
        started = client.start_rollout(release, **plan)
        warn_of_contents(started)
        view.show_notices(started)
        finish(client, started, "completed" if wait else None, patience, as_json)


@app.command()
def status(
    rollout_id: RolloutId,
    watch: Annotated[bool, typer.Option("--watch", help="Follow it until it stops.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a rollout, its gates, and the state of each device."""
    client = connect()
    rollout = _follow(client, rollout_id, None) if watch else client.rollout(rollout_id)
    emit(rollout, as_json, lambda: view.show_rollout(rollout))


@app.command()
def decisions(rollout_id: RolloutId, as_json: JsonFlag = False) -> None:
    """Show each decision in a rollout, and why it was made."""
    found = connect().decisions(rollout_id)
    emit(found, as_json, lambda: view.show_decisions(found))


@app.command("list")
def list_rollouts(as_json: JsonFlag = False) -> None:
    """List the rollouts, newest first."""
    rollouts = connect().rollouts()
    rows = [
        (
            it["id"],
            f"{it['model']}:{it['version']}",
            view.state(it),
            view.counts(it),
            local_time(it["created"]),
        )
        for it in rollouts
    ]
    columns = ("Rollout", "Release", "State", "Devices", "Started")
    empty = "No rollouts yet. See `edgefleet rollout start`."
    emit(rollouts, as_json, lambda: print_table(columns, rows, empty))


def _add_verb(verb: str, job: str, goal: str | None, consequence: str = "") -> None:
    def steer(
        rollout_id: RolloutId,
        wait: Wait = False,
        timeout: Timeout = None,
        yes: YesFlag = False,
        as_json: JsonFlag = False,
    ) -> None:
        client, patience = connect(), optional_seconds(timeout)
        if consequence:
            confirm(f"{view.headline(client.rollout(rollout_id))} {consequence}", yes)
        finish(
            client,
            client.steer_rollout(rollout_id, verb),
            goal if wait else None,
            patience,
            as_json,
        )

    app.command(verb, help=job)(steer)


_add_verb("pause", "Start no more installs for now.", None)
_add_verb("resume", "Go on after a pause, or after a halt that was not rolled back.", "completed")
_add_verb("promote", "Approve the next wave, or pass this one without its evidence.", "completed")
_add_verb("retry", "Try again where it failed.", "completed")
_add_verb("abort", "Stop for good.", "aborted", "Devices that have switched will keep it.")
_add_verb(
    "rollback",
    "Stop, and revert.",
    "rolled-back",
    "Every device that it selects will leave that release.",
)


def finish(
    client: "Client", rollout: Rollout, goal: str | None, patience: float | None, as_json: bool
) -> None:
    """Shows a rollout. With a goal, it waits for the end, and fails unless that is the goal."""
    rollout = _follow(client, rollout["id"], patience) if goal else rollout
    emit(
        rollout,
        as_json,
        lambda: view.show_rollout(rollout) if goal else view.show_briefly(rollout),
    )
    stuck = any(
        it["state"] == "failed" and it["serving"] == rollout["version"] for it in rollout["devices"]
    )
    if goal and (rollout["state"] != goal or (stuck and goal == "rolled-back")):
        raise typer.Exit(1)
    if goal == "completed" and rollout["held"]:
        raise typer.Exit(HELD)


def _follow(client: "Client", rollout_id: int, patience: float | None) -> Rollout:
    with view.watching() as watch:
        return client.wait_for_rollout(rollout_id, timeout_seconds=patience, progress=watch)
