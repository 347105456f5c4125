"""Renders the report as one HTML page, which loads nothing from elsewhere.

It shows the user's samples, so nothing may send it off the build machine.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from edgefleet_builder.report import ArtifactReport, Reference, Report
from edgefleet_builder.report.sheet import Section
from edgefleet_builder.report.tables import program_tables, size_text, speed_table, summary_table
from edgefleet_builder.report.tradeoff import tradeoff_plot, tradeoff_table


@dataclass(frozen=True)
class PlotRow:
    """One row of a plot. Positions are percentages of its width."""

    name: str
    text: str
    start: float
    end: float
    point: float | None = None
    kind: str = "passed"


def render_page(report: Report, sheet: Sequence[Section]) -> str:
    loader = jinja2.PackageLoader(__package__, ".")
    templates = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    subjects: list[tuple[str, str, Reference | ArtifactReport]] = [
        ("source", "source", report.reference)
    ]
    rows = [*subjects, *((a.target, a.status, a) for a in report.artifacts)]
    timed = [
        (n + "*" * x.performance.stand_in, k, x.performance) for n, k, x in rows if x.performance
    ]
    drops, lines = _drops(report)
    return templates.get_template("page.html.j2").render(
        report=report,
        sheet=sheet,
        summary=summary_table(report),
        speed=speed_table(report),
        program=program_tables(report),
        details=[
            *((a.target, a) for a in report.artifacts),
            *((f"{a.target}, {n}", a) for n, it in report.parts.items() for a in it.artifacts),
        ],
        tried=report.tradeoff and tradeoff_table(report.tradeoff),
        curve=report.tradeoff and tradeoff_plot(report, report.tradeoff),
        drops=drops,
        lines=lines,
        sizes=_bars([(n, kind, x.bytes, size_text(x.bytes)) for n, kind, x in rows if x.bytes]),
        latencies=_bars([(n, kind, p.p50_ms, f"{p.p50_ms:.3g} ms") for n, kind, p in timed]),
        memories=_bars([(n, k, p.memory_bytes, size_text(p.memory_bytes)) for n, k, p in timed]),
    )


def _bars(rows: Sequence[tuple[str, str, float, str]]) -> list[PlotRow]:
    most = max((value for _, _, value, _ in rows), default=0) or 1
    return [
        PlotRow(name, text, 0, 100 * value / most, kind=kind) for name, kind, value, text in rows
    ]


def _drops(report: Report) -> tuple[list[PlotRow], dict[str, float]]:
    """Returns a row for each drop with its interval, and the positions of zero and the budget."""
    budget = report.reference.budget
    scored = [
        (a, a.drop, a.interval) for a in report.artifacts if a.interval and a.drop is not None
    ]
    ends = [0, budget, *(end for _, drop, interval in scored for end in (drop, *interval))]
    margin = (max(ends) - min(ends)) / 20 or 1
    low, high = min(ends) - margin, max(ends) + margin

    def at(value: float) -> float:
        return 100 * (value - low) / (high - low)

    rows = [
        PlotRow(a.target, f"{drop:.2f}", at(interval[0]), at(interval[1]), at(drop), a.status)
        for a, drop, interval in scored
    ]
    return rows, {"0": at(0), f"budget {budget:.3g}": at(budget)}
