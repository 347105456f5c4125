"""A build as a person sees it in a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from edgefleet.cli.console import err, out, print_table, printable, size
from edgefleet_builder.progress import Step
from edgefleet_builder.report import Report
from edgefleet_builder.report.tables import (
    float_layer_summary,
    program_tables,
    speed_table,
    summary_table,
)
from edgefleet_builder.report.tradeoff import tradeoff_table


@contextmanager
def watching() -> Iterator[Callable[[Step], None]]:
    """Shows progress: one moving line in a terminal, and a line for each activity in a log."""
    text = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), TimeElapsedColumn(), BarColumn(20), text
    with Progress(
        *columns, console=err, transient=True, disable=not err.is_terminal, redirect_stdout=False
    ) as bar:
        task = bar.add_task("starting", total=None)

        def watch(step: Step) -> None:
            line = printable(f"{step.subject}: {step.activity}")
            if not err.is_terminal and line != bar.tasks[0].description:
                err.print(line)
            bar.tasks[0].total = step.total  # `update` cannot go back to an unknown total.
            bar.update(task, description=line, completed=step.done)

        yield watch


def show_report(report: Report, folder: Path) -> None:
    source = report.reference
    out.print(
        f"{report.name}:{report.version}, {source.metric} on {source.samples} {report.unit}, "
        f"with a {source.budget:.3g}-point budget\n"
    )
    print_table(*summary_table(report))
    out.print()
    if report.steps:
        out.print(printable(f"Steps: {'; '.join(report.steps)}."), end="\n\n")
    for table in program_tables(report):
        print_table(*table)
        out.print()
    if report.tradeoff:
        print_table(*tradeoff_table(report.tradeoff))
        out.print()
    print_table(*speed_table(report))
    lines = [*filter(None, map(float_layer_summary, report.artifacts)), *report.remarks]
    if report.reserve_bytes:
        lines.append(
            f"The source ({size(report.reserve_bytes)}) is in the release as its reserve. "
            "It is published too, and devices download it to time it. To leave it out, write "
            "reserve = false in the spec."
        )
    out.print("", *map(printable, lines), sep="\n")
    out.print(printable(f"Methods, plots and details: {folder / 'report.html'}"))
