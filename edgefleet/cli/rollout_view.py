"""Rollouts as a person sees them in a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from edgefleet.cli.comparison_view import show_comparison, show_sites, warn_of_contents
from edgefleet.cli.console import err, local_time, print_table, printable, say, size
from edgefleet_common.wording import name_some

Rollout = dict[str, Any]

_MOVING = ("pending", "waiting", "downloading", "proving", "shadowing", "rolling-back")


@contextmanager
def watching() -> Iterator[Callable[[Rollout], None]]:
    """Shows progress: a moving bar in a terminal, and a line for each change in a log."""
    columns = SpinnerColumn(), BarColumn(20), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as bar:
        task, advised = bar.add_task(""), False

        def watch(rollout: Rollout) -> None:
            nonlocal advised
            if not advised and (advice := advice_on_waiting(rollout)):
                err.print(advice)
                advised = True
            line, total = printable(headline(rollout)), sum(rollout["counts"].values())
            if not err.is_terminal and line != bar.tasks[0].description:
                err.print(line)
            done = total - sum(rollout["counts"].get(step, 0) for step in _MOVING)
            bar.update(task, description=line, total=total + 1, completed=done)

        yield watch


def advice_on_waiting(rollout: Rollout) -> str | None:
    """What to do for a wave that gets no traffic, and so would wait for ever."""
    idle = any(
        (it["gate"], it["outcome"], it["samples"]) == ("samples", "wait", 0)
        for it in rollout["gates"]
    )
    if not idle or rollout["state"] != "running":
        return None
    return (
        "The wave needs requests or camera frames to judge by. To pass it without them, run "
        f"`edgefleet rollout promote {rollout['id']}`."
    )


def counts(rollout: Rollout) -> str:
    return ", ".join(f"{count} {step}" for step, count in rollout["counts"].items())


def state(rollout: Rollout) -> str:
    sites = [] if rollout["reverting"] else sorted(rollout["held"])
    where = name_some(sites, 3)
    return f"{rollout['state']}, but held at {where}" if sites else str(rollout["state"])


def headline(rollout: Rollout) -> str:
    wave = f", wave {rollout['wave']} of {rollout['waves']}" if rollout["waves"] > 1 else ""
    taken_back = rollout["state"] in ("rolled-back", "withdrawn")
    still = f" It still serves on {rollout['serving']}." * bool(taken_back and rollout["serving"])
    return (
        f"Rollout {rollout['id']} of {rollout['model']}:{rollout['version']}: "
        f"{state(rollout)}{wave} ({counts(rollout)}). {rollout['reason']}{still}"
    ).strip()


def show_rollout(rollout: Rollout) -> None:
    show_briefly(rollout)
    if advice := advice_on_waiting(rollout):
        say(advice)
    if gates := [(it["gate"], it["outcome"], it["sentence"]) for it in rollout["gates"]]:
        say("")
        print_table(("Gate", "Verdict", "Evidence"), gates)
    say("")
    show_sites(rollout["site_tests"])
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


def show_briefly(rollout: Rollout) -> None:
    for line in (headline(rollout), *rollout["held"].values()):
        say(line)


def show_decisions(decisions: list[dict[str, Any]]) -> None:
    rows = [(local_time(it["at"]), it["wave"], it["action"], it["sentence"]) for it in decisions]
    print_table(("Time", "Wave", "Decision", "Why"), rows)


def show_notices(rollout: Rollout) -> None:
    for notice in rollout["notices"]:
        err.print(printable(notice))


def show_preview(preview: dict[str, Any]) -> None:
    for found in preview["comparisons"]:
        show_comparison(found)
    rows = [
        (it["name"], it["wave"], it["target"], it["precision"], size(it["bytes"]), "")
        if it["target"]
        else (it["name"], "", "nothing", "", "", it["reason"])
        for it in preview["devices"]
    ]
    print_table(("Device", "Wave", "Artifact", "Precision", "Download", "Why not"), rows)
    say("")
    say(f"{size(preview['bytes'])} in all.")
    warn_of_contents(preview)
    show_notices(preview)
    if preview["refusal"]:
        say(f"It would be refused. {preview['refusal']}")
