"""`edgefleet counts`, and a device's cameras and snapshots."""

import sys
import time
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from edgefleet.cli.console import JsonFlag, emit, local_time, print_table, say
from edgefleet.cli.device import Name
from edgefleet.cli.login import connect
from edgefleet.cli.options import DeviceName, GroupName, Select
from edgefleet.cli.remote import Expiry
from edgefleet.client.http import Document
from edgefleet_common.dates import parse_range
from edgefleet_common.errors import InputError
from edgefleet_common.units import duration, parse_pairs, parse_seconds

app, devices = typer.Typer(), typer.Typer()


@app.command()
def counts(
    device: DeviceName = None,
    group: GroupName = None,
    select: Select = None,
    camera: Annotated[str | None, typer.Option(help="Only cameras of this name.")] = None,
    rule: Annotated[str | None, typer.Option(help="Only rules of this name.")] = None,
    since: Annotated[
        str | None, typer.Option(help="As 7d, today or 2026-03-14. Default: an hour.")
    ] = None,
    until: Annotated[str | None, typer.Option(help="Likewise. Default: now.")] = None,
    step: Annotated[
        str | None, typer.Option(help="A row for each, as 15m. Without it, the table has sums.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what the cameras' lines and zones counted, and for how long they were watched."""
    if as_csv and as_json:
        raise InputError("Choose either --csv or --json.")
    if until and not since:
        raise InputError("--until needs --since.")
    start, end = parse_range(since, until, time.time())
    wanted: dict[str, Any] = {"device": device, "group": group, "camera": camera, "rule": rule}
    wanted |= {"select": parse_pairs(select or ()), "since": start, "until": end}
    if step:
        wanted["step"] = int(parse_seconds(step))
    if as_csv:
        sys.stdout.write(connect().counts_csv(**wanted))
        return
    rows = connect().counts(**wanted)
    emit(rows, as_json, lambda: _show(rows, by_time=bool(step)))
    if rows and not (as_json or step):
        first, last = min(it["time"] for it in rows), max(it["time"] + it["seconds"] for it in rows)
        if (start and first < start - 60) or (end and last > end + 60):
            period = f"{local_time(first)} to {local_time(min(last, time.time()))}"
            say(f"Older counts are kept in longer steps, so these sums cover {period}.")


@devices.command()
def cameras(name: Name, as_json: JsonFlag = False) -> None:
    """Show a device's cameras, as it last reported them."""
    found = connect().cameras(name)
    rows = [
        (
            it["name"],
            it["model"],
            ": ".join(filter(None, (it["state"], it["problem"] or it["warning"]))),
            "" if it["fps"] is None else f"{it['fps']:g}",
            f"{it['width']}x{it['height']}" if it["width"] else "",
            it["decoder"] or "",
            ", ".join(it["rules"]),
            local_time(it["reported"]),
        )
        for it in found
    ]
    columns = ("Camera", "Model", "State", "Frames/s", "Size", "Decoder", "Rules", "Reported")
    emit(found, as_json, lambda: print_table(columns, rows, f"{name} has no camera."))


@devices.command()
def snapshot(
    name: Name,
    camera: str,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="By default, NAME-CAMERA.jpg.")
    ] = None,
    timeout: Expiry = "1m",
    as_json: JsonFlag = False,
) -> None:
    """Fetch a camera's newest frame. The device refuses, unless it shares its inputs."""
    client = connect()
    out = out or Path(f"{client.device(name)['name']}-{camera}.jpg")
    client.snapshot(name, camera, out, timeout_seconds=parse_seconds(timeout))
    emit({"file": str(out)}, as_json, lambda: say(f"Wrote {out}."))


def _show(rows: list[Document], *, by_time: bool) -> None:
    counted, watched = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    for it in rows:
        names = it["device"], it["camera"], it["rule"], it["kind"], f"{it['model']}:{it['version']}"
        key = (*[local_time(it["time"])[:-3]] * by_time, *names)
        counted[key] += it["count"]
        watched[key] += it["watched_seconds"]
    print_table(
        (*["Time"] * by_time, "Device", "Camera", "Rule", "Kind", "Release", "Count", "Watched"),
        [(*key, f"{counted[key]:,}", duration(watched[key])) for key in sorted(counted)],
        "No camera with a rule was watched in that period.",
    )
