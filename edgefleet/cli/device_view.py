"""Devices as a person sees them in a terminal."""

from collections.abc import Iterator
from typing import Any

from edgefleet.cli.console import local_time, print_table, say, size
from edgefleet.cli.timing_view import show_timing


def connection(device: dict[str, Any]) -> str:
    if device["wiped"] or device["retiring"]:
        return "retiring, not yet wiped" if device["retiring"] else "wiped and revoked"
    if not device["approved"] and not device["revoked"]:
        return "awaits approval"
    if device["revoked"] or device["online"]:
        return "revoked" if device["revoked"] else "online"
    since = device["absence"]["at"] if device.get("absence") else device["last_seen"]
    return f"offline since {local_time(since)}" if device["last_seen"] else "never connected"


def labels_of(device: dict[str, Any]) -> str:
    return ", ".join(map("=".join, device["labels"].items()))


def models_of(device: dict[str, Any]) -> list[str]:
    lines = []
    for name, model in (device["models"] | device["installing"]).items():
        notes = [
            model["target"],
            name in device["pins"] and "pinned",
            model["stand_in"] and "stand-in",
            model["fallback"] and "fallback",
            model["phase"] == "trial" and "on trial",
            model["phase"] in ("fetching", "proving", "shadowing")
            and f"{model['phase']} {model['wanted']}",
            model["problem"] and "has a problem",
        ]
        remarks = ", ".join(note for note in notes if note)
        lines.append(f"{name}:{model['version'] or 'none'} ({remarks})")
    return lines


def show_device(device: dict[str, Any]) -> None:
    hardware, runtimes = device["capabilities"]["hardware"], device["capabilities"]["runtimes"]
    usable = [f"{name} {it['version']}" for name, it in runtimes.items() if it.get("version")]
    cap = device["bytes_per_second"]
    facts = {
        "Offline": device["absence"] and device["absence"]["message"],
        "Labels": labels_of(device),
        "Hardware": f"{hardware['cpu_model']}, {hardware['architecture']}, "
        f"{hardware['cores']} cores, {size(hardware['memory_bytes'])}",
        "Runtimes": ", ".join(usable) or "none",
        "Health": device["vitals"] and _health(device["vitals"]),
        "Doctor": _checks(device.get("checks", [])),
        "Disk": device.get("protection", {}).get("detail"),
        "Agent": device["agent_version"],
        "Bandwidth": cap and f"{size(cap)}/s",
        "Models": "; ".join(models_of(device)),
        "Notes": " ".join(filter(None, [device["refusal"], *_notes(device)])),
    }
    say(f"{device['name']} ({device['id']}): {connection(device)}")
    for title, fact in facts.items():
        if fact:
            say(f"  {title:10} {fact}")
    traffic = [
        (
            f"{it['model']}:{it['version']}",
            it["requests"],
            it["errors"],
            it["busy"],
            it["bad_input"],
            *(f"{it[key] or 0:.1f}" for key in ("p50_ms", "p95_ms")),
            size(it["memory_bytes"]),
            f"{it['correct']} of {it['labelled']}" * bool(it["labelled"]),
        )
        for it in device["traffic"]
    ]
    say("")
    columns = ("Last day", "Requests", "Errors", "Queue full", "Bad input")
    print_table(
        (*columns, "p50 ms", "p95 ms", "Memory", "Correct"), traffic, "No requests in the last day."
    )
    if device["benchmarks"]:
        say("")
        show_benchmarks(device["benchmarks"])
    for release, timing in device["timings"].items():
        show_timing(f"{release} on", timing)
    events = [
        (
            local_time(it["at"]),
            f"{it['model']}:{it['version']}" if it.get("version") else "",
            it["message"],
        )
        for it in sorted([*device["events"], *device["connections"]], key=lambda it: -it["at"])
    ]
    say("")
    print_table(("Time", "Release", "Event"), events, "No events.")


def show_benchmarks(results: list[dict[str, Any]]) -> None:
    rows = [
        (
            f"{it['model']}:{it['version']}",
            it["target"],
            f"{it['runtime']}, {it['processor']}{', stand-in' * it['stand_in']}",
            f"{it['p50_ms']:.2f}",
            f"{it['p95_ms']:.2f}",
            f"{it['per_second']:.0f}",
            size(it["memory_bytes"]),
        )
        for it in results
    ]
    columns = ("Benchmark", "Target", "On", "p50 ms", "p95 ms", "A second", "Memory")
    print_table(columns, rows, "It has no model to measure.")


def _notes(device: dict[str, Any]) -> Iterator[str]:
    """Describes a model's problems, which may be with another version than the one that serves."""
    for name, model in (device["models"] | device["installing"]).items():
        version = device["failed_versions"].get(name) or model["wanted"]
        if model["problem"]:
            yield f"{name}{f':{version}' if version else ''}: {model['problem']}"
        elif model["fallback"]:
            yield model["fallback"]


def _checks(checks: list[dict[str, Any]]) -> str:
    failed = " ".join(f"{it['name']}: {it['detail']}" for it in checks if not it["ok"])
    return failed or (f"Passed: {', '.join(it['name'] for it in checks)}" if checks else "")


def _health(vitals: dict[str, Any]) -> str:
    parts = [
        f"CPU {vitals['cpu']:.0%}",
        f"{size(vitals['memory_free_bytes'])} of memory free",
        f"{size(vitals['disk_free_bytes'])} of disk free",
        vitals["celsius"] and f"{max(vitals['celsius'].values()):.0f} °C",
        vitals["watts"] and f"{vitals['watts']:.1f} W",
        vitals["joules_per_inference"] and f"{vitals['joules_per_inference']:.3g} J a request",
    ]
    return ", ".join(filter(None, parts))
