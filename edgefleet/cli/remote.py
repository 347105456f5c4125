"""The commands that stand in for a shell on a device, and `edgefleet model`."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from edgefleet.cli.console import JsonFlag, YesFlag, confirm, emit, err, say
from edgefleet.cli.device import Name
from edgefleet.cli.login import connect
from edgefleet.cli.options import DeviceName, GroupName, Select, Timeout, Wait
from edgefleet.cli.settings import scope
from edgefleet_common.errors import InputError
from edgefleet_common.units import parse_seconds
from edgefleet_ota.commands import LogLine

devices = typer.Typer()
models = typer.Typer(no_args_is_help=True, help="Models on devices, whatever their versions.")

Expiry = Annotated[str, typer.Option(help="After this long, the device no longer takes it.")]


@devices.command()
def logs(
    name: Name,
    since: Annotated[str | None, typer.Option(help="Only this far back, as 10m.")] = None,
    lines: Annotated[int | None, typer.Option("--lines", "-n", help="By default, 200.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until Ctrl-C.")] = False,
    timeout: Expiry = "1m",
    as_json: JsonFlag = False,
) -> None:
    """Print the agent's recent log. Its times are by the device's clock, in UTC."""
    if follow and as_json:
        raise InputError("--json prints one document, so it cannot --follow.")
    client, back = connect(), parse_seconds(since) if since else None
    follows = partial(client.follow_device_logs, on_delay=lambda it: err.print(f"{it} Waiting."))
    read = follows if follow else client.device_logs
    found = read(name, since_seconds=back, lines=lines, timeout_seconds=parse_seconds(timeout))

    def show() -> None:
        for line in found:
            print(LogLine(**line), flush=True)

    with suppress(KeyboardInterrupt):
        emit(found, as_json, show)


@devices.command()
def restart(
    name: Name, timeout: Expiry = "2m", yes: YesFlag = False, as_json: JsonFlag = False
) -> None:
    """Restart the agent, and wait until it is back. The board itself is not restarted."""
    (client := connect()).device(name)
    confirm(f"Requests on {name} wait while its models load again.", yes)
    done = client.restart_device(name, timeout_seconds=parse_seconds(timeout))
    emit(done, as_json, lambda: say(f"{name} has restarted."))


@devices.command()
def diagnose(
    name: Name,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="By default, NAME.zip.")] = None,
    timeout: Expiry = "2m",
    as_json: JsonFlag = False,
) -> None:
    """Fetch a device's state, settings, packages and log, with no input or password."""
    client = connect()
    out = out or Path(f"{client.device(name)['name']}.zip")
    client.diagnose_device(name, out, timeout_seconds=parse_seconds(timeout))
    emit({"file": str(out)}, as_json, lambda: say(f"Wrote {out}."))


@devices.command()
def retire(name: Name, yes: YesFlag = False, as_json: JsonFlag = False) -> None:
    """Have a device delete its models, settings and log when it is next heard. Then revoke it."""
    (client := connect()).device(name)
    confirm(f"{name} stops answering and wipes itself. This cannot be undone.", yes)
    note = f"{name} wipes itself when it is next heard. `edgefleet device show {name}` says when."
    emit(client.retire_device(name), as_json, lambda: say(note))


@models.command()
def remove(
    model: str,
    device: DeviceName = None,
    group: GroupName = None,
    select: Select = None,
    wait: Wait = False,
    timeout: Timeout = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Take a model off devices, and keep it from later ones. Only a new rollout brings it back."""
    client, seconds = connect(), parse_seconds(timeout) if timeout else None
    whom = device or ("The chosen devices" if group or select else "Every device")
    confirm(f"{whom} will stop answering for {model}, and delete its files.", yes)
    removal = client.remove_model(model, **scope(device, group, select))
    if wait:
        removal = client.wait_for_removal(removal["id"], timeout_seconds=seconds)
    notes = {
        "offline": "Offline devices that remove it when they return",
        "too_old": "Devices that keep it until their agents are updated",
    }
    left = "".join(f" {words}: {removal[key]:,}." for key, words in notes.items() if removal[key])
    verb = "Removed" if removal["settled"] else "Removing"
    emit(removal, as_json, lambda: say(f"{verb} {model} from {removal['scope']}.{left}"))
    if wait and removal["too_old"]:
        raise typer.Exit(1)
