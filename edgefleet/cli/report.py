"""`edgefleet report`."""

import csv
import sys
from typing import Annotated, Any

import typer

from edgefleet.cli.console import JsonFlag, emit, print_table, say
from edgefleet.cli.login import connect
from edgefleet.cli.options import GroupName, Select
from edgefleet_common.units import as_cell, parse_choices, parse_pairs, parse_seconds

app = typer.Typer()

_OUTCOMES = (
    ("  the model failed", "failed", "{:,}"),
    ("  the queue was full", "busy", "{:,}"),
    ("  nothing was loaded", "unavailable", "{:,}"),
    ("  the caller gave up", "abandoned", "{:,}"),
    ("Bad input", "bad_input", "{:,}"),
    ("Failed runs, covered or not", "model_failures", "{:,}"),
)
_TOKENS = (
    ("Tokens read", "prompt_tokens", "{:,}"),
    ("  from the cache", "cached_tokens", "{:,}"),
    ("Tokens written", "tokens", "{:,}"),
    ("First token, p50 ms", "first_token_ms", "{:,.0f}"),
    ("Tokens a second", "tokens_per_second", "{:,.1f}"),
    ("Answers cut off", "cut_off_share", "{:.1%}"),
    ("Joules for 1,000 tokens", "joules_per_1000_tokens", "{:,.0f}"),
    ("Cost for 1,000 tokens", "cost_per_1000_tokens", "{:.3g}"),
)
# Each row of the table: its title, its field and its form. Artifacts stand side by side.
_LINES = (
    ("Devices", "devices", "{:,}"),
    ("Accuracy change, points", "accuracy_change", "{:+.1f}"),
    ("Field accuracy", "field_accuracy", "{:.1f}%"),
    ("Requests", "requests", "{:,}"),
    ("Errors", "errors", "{:,}"),
    *_OUTCOMES,
    ("p50 ms", "p50_ms", "{:.1f}"),
    ("p95 ms", "p95_ms", "{:.1f}"),
    ("p99 ms", "p99_ms", "{:.1f}"),
    ("Answers a second, when busy", "per_second", "{:,.0f}"),
    ("Utilisation", "utilisation", "{:.1%}"),
    ("Joules for 1,000", "joules_per_1000", "{:,.0f}"),
    ("Cost for 1,000", "cost_per_1000", "{:.3g}"),
    ("Fallbacks", "fallbacks", "{:,}"),
    ("Seconds to recover", "recovery_seconds", "{:,.0f}"),
    ("In approved locations", "approved_share", "{:.0%}"),
)
_SIDE_BY_SIDE = 5


@app.command()
def report(
    since: Annotated[str, typer.Option(help="How far to look back.")] = "7d",
    select: Select = None,
    group: GroupName = None,
    per_kwh: Annotated[float | None, typer.Option(help="The price of a kilowatt hour.")] = None,
    per_device_hour: Annotated[
        list[str] | None,
        typer.Option(metavar="[TARGET=]PRICE", help="What a device costs an hour."),
    ] = None,
    approved: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B", help="Approved locations. By default, the release's restriction."
        ),
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show accuracy, speed, energy, cost and fallbacks for each target of each release."""
    rows = connect().report(
        seconds=parse_seconds(since),
        select=parse_pairs(select or ()),
        group=group,
        per_kwh=per_kwh,
        per_device_hour=parse_pairs(it if "=" in it else f"*={it}" for it in per_device_hour or ()),
        approved=parse_choices(approved or ()),
    )
    emit(rows, as_json, lambda: _write_csv(rows) if as_csv else _show(rows))


def _show(rows: list[dict[str, Any]]) -> None:
    for at in range(0, len(rows), _SIDE_BY_SIDE):
        some = rows[at : at + _SIDE_BY_SIDE]
        columns = ["", *(f"{it['model']}:{it['version']} {it['target']}" for it in some)]
        lines = [
            (title, *("-" if it[field] is None else form.format(it[field]) for it in some))
            for title, field, form in _LINES + _TOKENS * any(it.get("tokens") for it in some)
        ]
        print_table(columns, lines)
        say("")
    say("A dash was not measured, or has no price." if rows else "Nothing has been rolled out.")


def _write_csv(rows: list[dict[str, Any]]) -> None:
    usual, outcomes = (it[1] for it in _LINES if it not in _OUTCOMES), (it[1] for it in _OUTCOMES)
    fields = ["model", "version", "target", *usual, "labelled", *outcomes]
    fields += [it[1] for it in _TOKENS]
    writer = csv.writer(sys.stdout)
    writer.writerow(fields)
    writer.writerows([as_cell(row[field]) for field in fields] for row in rows)
