"""`edgefleet settings`."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, time
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from edgefleet.cli.console import (
    JsonFlag,
    YesFlag,
    ask_secret,
    confirm,
    emit,
    err,
    local_time,
    print_table,
    printable,
    say,
)
from edgefleet.cli.login import connect
from edgefleet.cli.options import DeviceName, GroupName, Select, Timeout, Wait
from edgefleet.client import Client
from edgefleet.client.http import Document
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_common.toml import parse_toml
from edgefleet_common.units import as_toml, parse_pairs, parse_seconds
from edgefleet_ota.settings.keys import flatten, path_of

app = typer.Typer(no_args_is_help=True, help="Cameras, thresholds and more, set from afar.")

DryRun = Annotated[bool, typer.Option("--dry-run", help="Check it and show the differences only.")]
Change = Annotated[int | None, typer.Argument(help="A change's number. By default, the latest.")]
_PAIR = re.compile(r"""((?:[^="']|"[^"]*"|'[^']*')+)=(.*)""", re.DOTALL)


@app.command("set")
def set_values(
    pairs: Annotated[
        list[str], typer.Argument(metavar="KEY=VALUE...", help="A VALUE of - is asked for, unseen.")
    ],
    device: DeviceName = None,
    group: GroupName = None,
    select: Select = None,
    dry_run: DryRun = False,
    wait: Wait = False,
    timeout: Timeout = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Set values, as models.birds.top_k=1, for the fleet or for some devices."""
    values = {key: value for pair in pairs for key, value in _read_pair(pair).items()}
    send = partial((client := connect()).set_settings, values, **scope(device, group, select))
    _send(client, send, dry_run, wait, timeout, yes, as_json)


@app.command()
def unset(
    keys: Annotated[
        list[str], typer.Argument(metavar="KEY...", help="Or a table, as cameras.door.")
    ],
    device: DeviceName = None,
    group: GroupName = None,
    select: Select = None,
    dry_run: DryRun = False,
    wait: Wait = False,
    timeout: Timeout = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Take values away, for the same devices that they were set for."""
    send = partial((client := connect()).unset_settings, keys, **scope(device, group, select))
    _send(client, send, dry_run, wait, timeout, yes, as_json)


@app.command()
def apply(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    device: DeviceName = None,
    group: GroupName = None,
    select: Select = None,
    dry_run: DryRun = False,
    wait: Wait = False,
    timeout: Timeout = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Set the values of a file like agent.toml. What only an earlier file had is unset."""
    send = partial((client := connect()).apply_settings, file, **scope(device, group, select))
    _send(client, send, dry_run, wait, timeout, yes, as_json)


@app.command()
def show(device: str, as_json: JsonFlag = False) -> None:
    """Show each value in force on a device, and where it comes from."""
    found = connect().device_settings(device)
    emit(found, as_json, lambda: _show_device(found))


@app.command("list")
def list_settings(as_json: JsonFlag = False) -> None:
    """List what is set, and for whom."""
    layers = connect().settings()
    rows = [
        (it["scope"], key, as_toml(value)) for it in layers for key, value in it["values"].items()
    ]
    emit(layers, as_json, lambda: print_table(("For", "Key", "Value"), rows, "Nothing is set."))


@app.command()
def history(
    limit: Annotated[int, typer.Option(min=1, help="How many of the newest.")] = 50,
    as_json: JsonFlag = False,
) -> None:
    """List the changes, newest first."""
    changes = connect().settings_history(limit)
    columns = ("Change", "When", "Who", "For", "Keys", "State", "Devices")
    rows = [
        (
            *(it["id"], local_time(it["created"]), it["who"], it["scope"]),
            *(", ".join(each["key"] for each in it["differences"]), it["state"], _counts(it)),
        )
        for it in changes
    ]
    emit(changes, as_json, lambda: print_table(columns, rows, "No changes yet."))


@app.command()
def diff(change: Change = None, as_json: JsonFlag = False) -> None:
    """Show what a change altered, and how it has fared."""
    found = _find(connect(), change, rolled_back=True)
    emit(found, as_json, lambda: _show_change(found))


@app.command()
def rollback(
    change: Change = None,
    wait: Wait = False,
    timeout: Timeout = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Take a change back from every device at once. Later changes stay."""
    seconds = parse_seconds(timeout) if timeout else None
    found = _find(client := connect(), change, rolled_back=False)
    keys = ", ".join(it["key"] for it in found["differences"])
    confirm(f"Change {found['id']} is taken back from {found['scope']}: {keys}.", yes)
    found = client.roll_back_settings(found["id"])
    if wait:
        found = client.wait_for_settings(found["id"], timeout_seconds=seconds)
    emit(found, as_json, lambda: show_outcome(found) if wait else say(_outcome(found)))
    if wait and is_in_doubt(found):
        raise typer.Exit(1)


@app.command()
def retry(device: str, yes: YesFlag = False, as_json: JsonFlag = False) -> None:
    """Send a device its settings again, and have it try what it went back from."""
    emit(connect().retry_settings(device), as_json, lambda: say(f"Sent to {device} again."))


def scope(device: str | None, group: str | None, select: list[str] | None) -> dict[str, Any]:
    return {"device": device, "group": group, "select": parse_pairs(select or ())}


def _read_pair(pair: str) -> dict[str, Any]:
    """A value is TOML, or else plain text: a shell takes the quotes off."""
    if not (match := _PAIR.fullmatch(pair)):
        raise InputError("Write each setting as KEY=VALUE, with no space around the =.")
    path, text = path_of(match[1].strip()), match[2].strip()
    value: Any = ask_secret(match[1]) if text == "-" else text
    if text != "-" and (path[0] != "secrets" or text.startswith(('"', "'"))):
        with suppress(InputError):
            value = parse_toml(f"value = {text}", "The value")["value"]
    value = text if isinstance(value, date | time) else value
    return flatten({path[-1]: value}, path[:-1])


def _send(
    client: Client,
    send: Callable[..., Document],
    dry_run: bool,
    wait: bool,
    timeout: str | None,
    yes: bool,
    as_json: bool,
) -> None:
    seconds, plan = parse_seconds(timeout) if timeout else None, send(dry_run=True)
    held = f" {plan['holding']:,} hold some of it in their own file." * bool(plan["holding"])
    summary = f"For {plan['scope']}. Devices whose settings it alters: {plan['devices']:,}.{held}"
    lines = [*_differences(plan["differences"]), summary]
    differs = plan["differences"] or plan["devices"]
    if dry_run and differs:
        emit(plan, as_json, lambda: list(map(say, lines)))
        return
    if differs:
        for line in lines:
            err.print(printable(line))
        confirm("It goes out in waves.", yes)
        plan = send()
    if plan["under_way"] and not (plan["change"] or dry_run):  # It may have asked for the same.
        earlier = client.settings_change(plan["under_way"])
        plan["change"] = earlier if earlier["state"] != "rolled-back" else None
    if plan["change"] and wait:
        plan["change"] = client.wait_for_settings(plan["change"]["id"], timeout_seconds=seconds)
    change = plan["change"]
    emit(plan, as_json, lambda: show_outcome(change))
    if wait and change and (change["state"] != "completed" or is_in_doubt(change)):
        raise typer.Exit(1)


def is_in_doubt(change: Document) -> bool:
    """A wave that ran out of time can leave a device on trial, which may still go back."""
    return bool(change["problems"]) or "trial" in change["counts"]


def _find(client: Client, number: int | None, *, rolled_back: bool) -> Document:
    if number is not None:
        return client.settings_change(number)
    found = (
        it for it in client.settings_history(100) if rolled_back or it["state"] != "rolled-back"
    )
    if (latest := next(found, None)) is None:
        raise EdgefleetError("There is no such change. See `edgefleet settings history`.")
    return latest


def _differences(items: Iterable[Document]) -> list[str]:
    return [
        f"{sign} {it['key']} = {as_toml(it[side])}"
        for it in items
        for sign, side in (("-", "old"), ("+", "new"))
        if it[side] is not None
    ]


def _counts(change: Document) -> str:
    found = [f"{count:,} {state.replace('-', ' ')}" for state, count in change["counts"].items()]
    return "The rollback: " * bool(found and change["state"] == "rolled-back") + ", ".join(found)


def _outcome(change: Document) -> str:
    state, counts = change["state"].replace("-", " "), _counts(change)
    whose = "" if change["state"] == "rolled-back" else "Devices: "
    parts = (f"Change {change['id']} is {state}.", change["reason"], counts and f"{whose}{counts}.")
    return " ".join(filter(None, parts))


def show_outcome(change: Document | None) -> None:
    say(_outcome(change) if change else "Nothing differs, so nothing was changed.")
    for name, why in change["problems"].items() if change else ():
        say(f"  {name}: {why}")


def _show_change(change: Document) -> None:
    say(f"By {change['who']} at {local_time(change['created'])}, for {change['scope']}:")
    for line in _differences(change["differences"]):
        say(line)
    show_outcome(change)


def _show_device(found: Document) -> None:
    rows = [
        (key, as_toml(it["value"]), it["source"] + f", change {it['change']}" * bool(it["change"]))
        for key, it in found["values"].items()
    ]
    print_table(("Key", "Value", "From"), rows)
    if found["holds"]:
        say(f"Its own file holds {', '.join(found['holds'])} against the server.")
    for part, why in found["problems"].items():
        say(f"{part} is not as the server has it. {why}")
    if found["state"] == "trial":
        say("Some of these are on trial.")
    elif found["state"] != "failed" and found["reason"]:
        say(found["reason"])
    if found["pending"]:
        say("Still to reach it:")
    for line in _differences(found["pending"]):
        say(line)
