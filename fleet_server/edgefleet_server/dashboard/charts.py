"""Lays series out as SVG paths, in a box of 1000 by 100 that the page stretches. No I/O."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from edgefleet_server.monitoring.series import Frame

WIDTH, HEIGHT = 1000, 100

Values = Sequence[float | None]


@dataclass(frozen=True)
class Chart:
    title: str
    frame: Frame
    series: Mapping[str, Values]  # The first is the subject, and the rest are beside it.
    show: Callable[[float | None], str]
    bars: bool = False  # Stacked. Otherwise lines.
    least_top: float = 0  # So that a trifle does not fill the chart.
    empty: str = "No requests in this period."
    shades: Mapping[str, int] = field(default_factory=dict)  # Colours. Otherwise by position.

    @property
    def has_data(self) -> bool:
        return any(it is not None for values in self.series.values() for it in values)

    @cached_property
    def top(self) -> float:
        steps = [[it or 0 for it in step] for step in zip(*self.series.values(), strict=True)]
        return round_up(max(self.least_top, *map(sum if self.bars else max, steps)) or 1)

    @cached_property
    def bottom(self) -> float:
        lowest = min(it or 0 for values in self.series.values() for it in values)
        return -round_up(-lowest) if lowest < 0 else 0

    def shade(self, index: int) -> int:
        return self.shades.get(list(self.series)[index], index)

    def paths(self) -> list[str]:
        if not self.bars:
            return [self._line(values) for values in self.series.values()]
        floor, paths = [0.0] * self.frame.count, []
        for values in self.series.values():
            paths.append(self._bars(values, floor))
            floor = [below + (it or 0) for below, it in zip(floor, values, strict=True)]
        return paths

    def readings(self) -> list[list[str]]:
        """Returns each series' value as text, for each step."""
        return [list(map(self.show, step)) for step in zip(*self.series.values(), strict=True)]

    def summary(self, name: str) -> str:
        """Returns the sum of a series' bars, or the last value of its line."""
        known = [it for it in self.series[name] if it is not None]
        return self.show((sum(known) if self.bars else known[-1]) if known else None)

    def _y(self, value: float) -> str:
        return f"{HEIGHT * (self.top - value) / (self.top - self.bottom):.1f}"

    def _line(self, values: Values) -> str:
        """Draws a line with its gaps. A point on its own is a short level stroke."""
        width, parts = WIDTH / self.frame.count, []
        for at, value in enumerate(values):
            if value is not None:
                joined = at > 0 and values[at - 1] is not None
                alone = not joined and (at + 1 == len(values) or values[at + 1] is None)
                x = width * (at + (0.2 if alone else 0.5))
                parts.append(f"{'L' if joined else 'M'}{x:.0f} {self._y(value)}")
                parts += [f"h{0.6 * width:.0f}"] * alone
        return "".join(parts)

    def _bars(self, values: Values, floor: Sequence[float]) -> str:
        width = WIDTH / self.frame.count
        return "".join(
            f"M{width * (at + 0.12):.1f} {self._y(below)}V{self._y(below + value)}"
            f"h{0.76 * width:.1f}V{self._y(below)}z"
            for at, (value, below) in enumerate(zip(values, floor, strict=True))
            if value
        )


def round_up(value: float) -> float:
    """Rounds up to a round number whose half is round too."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(it * power for it in (1, 2, 3, 4, 6, 8, 10, 20) if it * power >= value)
