"""`edgefleet capture`."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from edgefleet.cli.console import JsonFlag, YesFlag, confirm, emit, print_table, say
from edgefleet.cli.login import connect
from edgefleet.cli.options import DeviceName, GroupName, Select, Timeout, Wait
from edgefleet.cli.settings import is_in_doubt, scope, show_outcome
from edgefleet.client import Client
from edgefleet.client.http import Document
from edgefleet_common.errors import InputError
from edgefleet_common.units import parse_seconds, parse_threshold
from edgefleet_common.wording import name_some

app = typer.Typer(no_args_is_help=True, help="Have devices keep the inputs that are worth a look.")

MAX_NAMED = 5
_HOLDING = {"holding": "Their own agent.toml holds these settings, so this does not reach them"}
_OBSTACLES = {
    "not_sharing": "These keep their samples on site, as their agent.toml lacks share_inputs",
    "limited": "These mask or blur what they send",
    "too_old": "These need a newer agent",
    **_HOLDING,
}


@app.command()
def start(
    model: str,
    rule: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[=VALUE]",
            help="flagged, disagree, uncertain[=SCORE], novel or random[=SHARE]. "
            "Repeatable. By default, all five.",
        ),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(help="Samples for each device. By default 500.")
    ] = None,
    device: DeviceName = None,
    group: GroupName = None,
    select: Select = None,
    disk: Annotated[str | None, typer.Option(help="For each rule. By default 200M.")] = None,
    daily: Annotated[
        str | None, typer.Option(help="What each rule may send in a day. By default 50M.")
    ] = None,
    window: Annotated[
        list[str] | None, typer.Option(help="Send only then, as 22:00-04:00. Repeatable.")
    ] = None,
    timezone: Annotated[
        str | None, typer.Option(help="Of the windows, where a device has no label timezone.")
    ] = None,
    when_metered: Annotated[
        bool, typer.Option("--when-metered", help="Send over metered links too.")
    ] = False,
    wait: Wait = False,
    timeout: Timeout = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Start keeping a model's inputs, in place of the earlier rules for the same devices."""
    send = partial(
        (client := connect()).start_capture,
        model,
        dict(map(_read_rule, rule or ())),
        limit=limit,
        disk=disk,
        daily=daily,
        windows=window or (),
        timezone=timezone,
        when_metered=when_metered,
        **scope(device, group, select),
    )
    plan = send(dry_run=True)
    confirm(f"Inputs of {model} are kept, and sent where that is allowed, {_where(plan)}.", yes)
    _send(client, send, f"Capture of {model} starts", _OBSTACLES, wait, timeout, as_json)


@app.command()
def stop(
    model: str,
    device: DeviceName = None,
    group: GroupName = None,
    select: Select = None,
    wait: Wait = False,
    timeout: Timeout = None,
    _yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Stop keeping a model's inputs. Devices still send those that they have kept."""
    send = partial((client := connect()).stop_capture, model, **scope(device, group, select))
    _send(client, send, f"Capture of {model} stops", _HOLDING, wait, timeout, as_json)


@app.command()
def show(
    model: str,
    device: DeviceName = None,
    group: GroupName = None,
    select: Select = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what each device has taken, and why any of it does not come."""
    found = connect().capture(model, **scope(device, group, select))
    columns = ("Device", "State", "Rules", "Taken", "Kept", "Waiting", "Here", "Shares", "Problem")
    empty = f"No device has {model}, or was told to capture it."
    emit(found, as_json, lambda: print_table(columns, map(_row, found), empty))


def _read_rule(text: str) -> tuple[str, float | None]:
    name, equals, value = text.partition("=")
    try:
        return name, parse_threshold(value) if equals else None
    except InputError:
        raise InputError(f"{text!r} is not a rule. Write it as random=0.01 or random=1%.") from None


def _where(plan: Document) -> str:
    return f"for {plan['scope']}: {plan['devices']:,} device{'s' * (plan['devices'] != 1)}"


def _send(
    client: Client,
    send: Callable[[], Document],
    what: str,
    obstacles: dict[str, str],
    wait: bool,
    timeout: str | None,
    as_json: bool,
) -> None:
    seconds, done = parse_seconds(timeout) if timeout else None, send()
    if wait:
        ids = [it["id"] for it in done["changes"]]
        done["changes"] = [client.wait_for_settings(it, timeout_seconds=seconds) for it in ids]

    def tell() -> None:
        say(f"{what} {_where(done)}.")
        for key, sentence in obstacles.items():
            if names := done[key]:
                say(f"{sentence}: {name_some(names, MAX_NAMED)}.")
        for change in done["changes"]:
            show_outcome(change)

    emit(done, as_json, tell)
    if wait and any(it["state"] != "completed" or is_in_doubt(it) for it in done["changes"]):
        raise typer.Exit(1)


def _row(it: Document) -> tuple[object, ...]:
    rules = (
        name + (f"={value:g}" if value is not None else "") for name, value in it["rules"].items()
    )
    limits = " and ".join(it["sharing_limits"])
    return (
        it["device"],
        it["state"].replace("-", " ") + ", offline" * (not it["online"]),
        " ".join(rules),
        f"{sum(it['taken'].values())}" + (f" of {it['limit']}" if it["limit"] else ""),
        *(it["kept"], it["waiting"], it["stored"]),
        "no" if not it["shares"] else f"with {limits}" if limits else "yes",
        it["problem"] or "",
    )
