"""Accuracy against time for the models that `min_speedup` tried: in words, a table and a plot."""

import math
from dataclasses import dataclass

from edgefleet_builder.report import Point, Report, Tradeoff
from edgefleet_builder.report.tables import NONE, Table

WIDTH, HEIGHT = 640, 300  # Of the area inside the axes.


@dataclass(frozen=True)
class Mark:
    number: int  # Its row in the table.
    x: float
    y: float
    point: Point


@dataclass(frozen=True)
class Plot:
    marks: list[Mark]
    times: dict[str, float]  # The ticks' labels, with their places.
    scores: dict[str, float]
    aim: tuple[float, float]  # The corner of the region that meets both aims.
    width: int = WIDTH
    height: int = HEIGHT


def speed_text(point: Point) -> str:
    return f"{'an estimated ' * point.estimated}{point.speedup:g} times as fast"


def nearest_points(tradeoff: Tradeoff, target: str, budget: float, metric: str) -> str:
    """Says that no model met both aims, and which came nearest on each side."""
    wanted, points = tradeoff.min_speedup, tradeoff.points
    said = [
        f"No model is {wanted:g} times as fast as the source within the budget of {budget:.3g}."
    ]
    if within := [it for it in points if it.target == target]:
        it = max(within, key=lambda it: it.speedup)
        said.append(
            f"The fastest within it is {speed_text(it)}, and loses {it.drop:.1f} points of "
            f"{metric} ({it.model})."
        )
        said += ["Its processor is not here, so quantising gets no credit."] * it.estimated
    if fast := [it for it in points if (it.best_speedup or 0) >= wanted and it.drop > budget]:
        it = min(fast, key=lambda it: it.drop)
        said.append(
            f"The best that could be fast enough loses {it.drop:.1f} before it is quantised "
            f"({it.model})."
        )
    return " ".join([*said, "Lower min_speedup, raise the budget, or give it more time and data."])


def tradeoff_table(tradeoff: Tradeoff) -> Table:
    return ("", "Model", "Form", "Score", "Drop", "ms", "Speed", "At best", "Training"), [
        (
            str(number),
            it.model,
            f"{it.target} {it.precision}{', chosen' * it.chosen}" if it.target else it.precision,
            f"{it.score:.1f}",
            f"{it.drop:.1f}",
            NONE if it.estimated else f"{tradeoff.source_ms / it.speedup:.3g}",
            f"{it.speedup:g}x{', estimated' * it.estimated}",
            f"{it.best_speedup:g}x" if it.best_speedup else "",
            it.training or "",
        )
        for number, it in enumerate(tradeoff.points, 1)
    ]


def tradeoff_plot(report: Report, tradeoff: Tradeoff) -> Plot:
    """Time is on a log scale, so that equal speed-ups are equal steps."""
    aim = (
        tradeoff.source_ms / tradeoff.min_speedup,
        report.reference.score - report.reference.budget,
    )
    pairs = [(tradeoff.source_ms / it.speedup, it.score) for it in tradeoff.points]
    times, scores = zip(aim, *pairs, strict=True)
    left, right = min(times) / 1.25, max(times) * 1.15
    margin = (max(scores) - min(scores)) / 12 or 1
    low, high = min(scores) - margin, max(scores) + margin

    def x(ms: float) -> float:
        return round(WIDTH * math.log(ms / left) / math.log(right / left), 1)

    def y(score: float) -> float:
        return round(float(HEIGHT * (high - score) / (high - low)), 1)

    decades = range(math.floor(math.log10(left)), math.ceil(math.log10(right)))
    ticks = [n * 10.0**power for power in decades for n in (1, 1.5, 2, 3, 5, 7)]
    steps = (n * 10.0**power for power in range(-3, 3) for n in (1, 2, 5))
    step = next(it for it in steps if (high - low) / it <= 7)
    levels = [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return Plot(
        [
            Mark(number, x(ms), y(score), point)
            for number, ((ms, score), point) in enumerate(
                zip(pairs, tradeoff.points, strict=True), 1
            )
        ],
        {f"{it:g}": x(it) for it in ticks if left <= it <= right},
        {f"{it:g}": y(it) for it in levels if 0 <= it <= 100},
        (x(aim[0]), y(aim[1])),
    )
