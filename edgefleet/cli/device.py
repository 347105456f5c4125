"""`edgefleet device`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from edgefleet.cli.console import (
    JsonFlag,
    YesFlag,
    confirm,
    emit,
    print_table,
    say,
)
from edgefleet.cli.device_view import connection, labels_of, models_of, show_benchmarks, show_device
from edgefleet.cli.login import connect
from edgefleet.cli.options import AcceptChanges, GroupName, Select
from edgefleet_common.durable import write_durably
from edgefleet_common.units import parse_bytes, parse_pairs, parse_seconds

app = typer.Typer(no_args_is_help=True, help="See and change the fleet's devices.")

Name = Annotated[str, typer.Argument(help="A device's name or id.")]
InputFile = Annotated[Path, typer.Argument(exists=True, dir_okay=False)]


@app.command("list")
def list_devices(
    select: Select = None,
    group: GroupName = None,
    revoked: Annotated[bool, typer.Option("--revoked", help="Those that were revoked.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the devices, and what each serves."""
    devices = connect().devices(parse_pairs(select or ()), group, revoked=revoked)
    rows = [(it["name"], connection(it), "; ".join(models_of(it)), labels_of(it)) for it in devices]
    columns = ("Device", "Connection", "Models", "Labels")
    empty = (
        "No device matches."
        if select or group or revoked
        else "No devices yet. See `edgefleet token create`."
    )
    emit(devices, as_json, lambda: print_table(columns, rows, empty))


@app.command()
def show(name: Name, as_json: JsonFlag = False) -> None:
    """Show a device's hardware, models, traffic and events."""
    device = connect().device(name)
    emit(device, as_json, lambda: show_device(device))


@app.command("set")
def change(
    name: Name,
    new_name: Annotated[str | None, typer.Option("--name", help="A new name.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="KEY= removes it. Repeatable.")
    ] = None,
    bandwidth: Annotated[
        str | None, typer.Option(help="Bytes a second for downloads, as 50k. 0 lifts the cap.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Change a device's name, labels or bandwidth cap."""
    rate = None if bandwidth is None else parse_bytes(bandwidth)
    labels = parse_pairs(label or ())
    device = connect().change_device(name, new_name=new_name, labels=labels, bytes_per_second=rate)
    emit(device, as_json, lambda: say(f"Saved {device['name']}."))


@app.command()
def revoke(name: Name, yes: YesFlag = False, as_json: JsonFlag = False) -> None:
    """Remove a device from the fleet for good. It keeps serving what it has."""
    client = connect()
    client.device(name)
    confirm(f"{name} is cut off at once, and must enrol anew to come back.", yes)
    emit(client.revoke_device(name), as_json, lambda: say(f"Revoked {name}."))


@app.command()
def bench(
    name: Name,
    timeout: Annotated[str, typer.Option(help="How long to wait for it.")] = "2m",
    as_json: JsonFlag = False,
) -> None:
    """Have a device measure its models on its own hardware."""
    results = connect().benchmark_device(name, timeout_seconds=parse_seconds(timeout))
    emit(results, as_json, lambda: show_benchmarks(results))


@app.command()
def admit(
    request: InputFile,
    out: Annotated[Path, typer.Option("--out", "-o", help="The reply to carry back.")],
    as_json: JsonFlag = False,
) -> None:
    """Enrol a device that has no network, from `edgefleet-agent enroll --request`."""
    reply = connect().admit_device(request.read_bytes())
    write_durably(out, json.dumps(reply).encode())
    note = f"Wrote {out}. On the device, run: edgefleet-agent enroll TOKEN --reply FILE"
    emit({"id": reply["device"], "file": str(out)}, as_json, lambda: say(note))


@app.command("import")
def import_labels(table: InputFile, as_json: JsonFlag = False) -> None:
    """Label devices from a CSV file with a name column. They need not be enrolled yet."""
    done = connect().import_labels(table)
    waiting = ", ".join(done["expected"][:5]) + ", …" * (len(done["expected"]) > 5)
    note = f" Not enrolled yet: {len(done['expected'])} ({waiting})." if waiting else ""
    same = f" Already so labelled: {done['unchanged']}." if done["unchanged"] else ""
    emit(done, as_json, lambda: say(f"Devices labelled: {done['updated']}.{same}{note}"))


@app.command("import-report")
def import_report(report: InputFile, as_json: JsonFlag = False) -> None:
    """Take in the status, telemetry and samples from `edgefleet-agent report`."""
    with report.open("rb") as file:
        done = connect().import_report(file)
    samples = f" and {done['samples']} new samples" * bool(done["samples"])
    lines = [f"Took {done['records']} new records{samples} from {done['name']}."]
    lines += [f"Samples not taken: {count}. {why}" for why, count in done["refused"].items()]
    emit(done, as_json, lambda: list(map(say, lines)))
    if done["refused"]:
        raise typer.Exit(1)


@app.command()
def approve(name: Name, as_json: JsonFlag = False) -> None:
    """Let a device that awaits approval have releases."""
    emit(connect().approve_device(name), as_json, lambda: say(f"Approved {name}."))


@app.command()
def pin(
    name: Name,
    model: Annotated[str, typer.Argument(metavar="MODEL[:VERSION]")],
    accept_changes: AcceptChanges = False,
    as_json: JsonFlag = False,
) -> None:
    """Keep rollouts away from a device. With a version, it first goes to that one."""
    device = connect().pin_device(name, *model.split(":", 1), accept_changes=accept_changes)
    emit(device, as_json, lambda: say(f"Pinned {name} on {model}."))


@app.command()
def unpin(name: Name, model: str, as_json: JsonFlag = False) -> None:
    """Let a device follow the latest rollout of a model again."""
    device = connect().unpin_device(name, model.partition(":")[0])
    emit(device, as_json, lambda: say(f"Unpinned {name}."))
