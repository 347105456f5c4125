"""`edgefleet device`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from edgefleet.cli.console import (
    JsonFlag,
    YesFlag,
    confirm,
    emit,
    local_time,
    print_table,
    say,
    size,
)
from edgefleet.cli.login import connect
from edgefleet.cli.options import Select
from ota.durable import write_durably
from ota.units import parse_bytes, parse_pairs

app = typer.Typer(no_args_is_help=True, help="See and change the fleet's devices.")

Name = Annotated[str, typer.Argument(help="A device's name or id.")]
InputFile = Annotated[Path, typer.Argument(exists=True, dir_okay=False)]


@app.command("list")
def list_devices(select: Select = None, as_json: JsonFlag = False) -> None:
    """List the devices, and what each serves."""
    devices = connect().devices(parse_pairs(select or ()))
    rows = [(it["name"], _connection(it), "; ".join(_models(it)), _labels(it)) for it in devices]
    columns = ("Device", "Connection", "Models", "Labels")
    empty = "No device matches." if select else "No devices yet. See `edgefleet token create`."
    emit(devices, as_json, lambda: print_table(columns, rows, empty))


@app.command()
def show(name: Name, as_json: JsonFlag = False) -> None:
    """Show a device's hardware, models, traffic and events."""
    device = connect().device(name)
    emit(device, as_json, lambda: _show(device))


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
    """Shut a device out of the fleet for good. It keeps serving what it has."""
    client = connect()
    client.device(name)
    confirm(f"{name} is cut off at once, and must enrol anew to come back.", yes)
    emit(client.revoke_device(name), as_json, lambda: say(f"Revoked {name}."))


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
def import_report(report: InputFile, as_json: JsonFlag = False) -> None:
    """Take in the status and telemetry from `edgefleet-agent report`."""
    done = connect().import_report(report.read_bytes())
    emit(done, as_json, lambda: say(f"Took {done['records']} new records from {done['name']}."))


def _connection(device: dict[str, Any]) -> str:
    if device["revoked"] or device["online"]:
        return "revoked" if device["revoked"] else "online"
    return f"offline since {local_time(device['last_seen'])}" if device["last_seen"] else "never"


def _labels(device: dict[str, Any]) -> str:
    return ", ".join(map("=".join, device["labels"].items()))


def _models(device: dict[str, Any]) -> list[str]:
    lines = []
    for name, model in (device["models"] | device["installing"]).items():
        notes = [
            model["target"],
            model["stand_in"] and "stand-in",
            model["fallback"] and "fallback",
            model["phase"] == "trial" and "on trial",
            model["phase"] in ("fetching", "proving") and f"{model['phase']} {model['wanted']}",
            model["problem"] and "has a problem",
        ]
        remarks = ", ".join(note for note in notes if note)
        lines.append(f"{name}:{model['version'] or 'none'} ({remarks})")
    return lines


def _show(device: dict[str, Any]) -> None:
    hardware, runtimes = device["capabilities"]["hardware"], device["capabilities"]["runtimes"]
    usable = [f"{name} {it['version']}" for name, it in runtimes.items() if it.get("version")]
    models = (device["models"] | device["installing"]).values()
    cap = device["bytes_per_second"]
    facts = {
        "Labels": _labels(device),
        "Hardware": f"{hardware['cpu_model']}, {hardware['architecture']}, "
        f"{hardware['cores']} cores, {size(hardware['memory_bytes'])}",
        "Runtimes": ", ".join(usable) or "none",
        "Agent": device["agent_version"],
        "Bandwidth": cap and f"{size(cap)}/s",
        "Models": "; ".join(_models(device)),
        "Notes": " ".join(
            filter(None, [device["refusal"], *(it["problem"] or it["fallback"] for it in models)])
        ),
    }
    say(f"{device['name']} ({device['id']}): {_connection(device)}")
    for title, fact in facts.items():
        if fact:
            say(f"  {title:10} {fact}")
    traffic = [
        (
            f"{it['model']}:{it['version']}",
            it["requests"],
            it["errors"],
            *(f"{it[key] or 0:.1f}" for key in ("p50_ms", "p95_ms")),
            size(it["memory_bytes"]),
        )
        for it in device["traffic"]
    ]
    say("")
    columns = ("Last day", "Requests", "Errors", "p50 ms", "p95 ms", "Memory")
    print_table(columns, traffic, "No requests in the last day.")
    events = [
        (
            local_time(it["at"]),
            f"{it['model']}:{it['version']}" * bool(it["version"]),
            it["message"],
        )
        for it in device["events"]
    ]
    say("")
    print_table(("Time", "Release", "Event"), events, "No events.")
