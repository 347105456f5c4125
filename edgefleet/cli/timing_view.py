"""Shows what the devices of one kind of hardware found when they timed a release."""

from typing import Any

from edgefleet.cli.console import print_table, say, size


def show_timing(title: str, timing: dict[str, Any]) -> None:
    say("")
    say(f"{title} {timing['hardware']}")
    say(timing["verdict"])
    rows = [
        (
            device["device"],
            it["target"],
            str(it["threads"] or "default"),
            f"{it['ms']:.2f}",
            f"{it['low_ms']:.2f} to {it['high_ms']:.2f}",
            str(it["runs"]),
            size(it["memory_bytes"]),
            f"{device['busy']:.0%}",
        )
        for device in timing["devices"]
        for it in device["figures"]
    ]
    if rows:
        columns = ("Timed by", "Target", "Threads", "ms", "Quartiles", "Runs", "Memory", "Busy")
        print_table(columns, rows)
        say(timing["method"])
    for device in timing["devices"]:
        for target, why in device["problems"].items():
            say(f"{device['device']} did not time {target}. {why}")
        for target, why in device["refused"].items():
            say(f"{device['device']} did not keep {target}. {why}")
        if device["state"] in ("timing", "no answer"):
            say(f"{device['device']} has not answered{' yet' * (device['state'] == 'timing')}.")
