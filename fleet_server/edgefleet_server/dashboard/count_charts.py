"""The charts of a device's counts. What was not watched is a band, so that it reads as no zero."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from edgefleet_common.units import duration
from edgefleet_server.dashboard import formatting
from edgefleet_server.dashboard.charts import HEIGHT, WIDTH, Chart, Values, round_up
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring.rollups import DAY, HOUR, MINUTE
from edgefleet_server.monitoring.series import Frame
from edgefleet_server.queries import count_search
from edgefleet_server.queries.camera_views import CameraView
from edgefleet_server.queries.count_search import CountFilter, CountView

NOT_WATCHED, NOT_HEARD = "Not watched", "Not watched, or not reported yet"
LEAST_GAP = 0.05  # Of a step. A switch of the model or of a setting takes less.
_SHADES = (0, 2, 3, 4, 5, 1)
_OF_A_ZONE = {"entered": "Entered", "dwelt": "Dwelt", "left": "Left"}
_OF_A_SOUND = {"heard": "Heard", "ended": "Ended"}
_OTHERS = {"left": "To the left", "right": "To the right", "up": "Upwards", "down": "Downwards"}


@dataclass(frozen=True)
class CountChart(Chart):
    """Bars side by side. The series named `gap` is the seconds of each step that have no counts."""

    gap: str = NOT_WATCHED

    @cached_property
    def _counts(self) -> list[Values]:
        return [values for name, values in self.series.items() if name != self.gap]

    @property
    def has_data(self) -> bool:
        return bool(self._counts)

    @cached_property
    def top(self) -> float:
        return round_up(max(self.least_top, *(it or 0 for each in self._counts for it in each)))

    def shade(self, index: int) -> int:
        return _SHADES[index % len(_SHADES)] if index < len(self._counts) else len(_SHADES)

    def paths(self) -> list[str]:
        width = WIDTH / self.frame.count
        bar = 0.8 * width / len(self._counts)
        paths = [
            "".join(
                f"M{width * (at + 0.1) + nth * bar:.1f} {HEIGHT}V{self._y(it)}h{bar:.1f}V{HEIGHT}z"
                for at, it in enumerate(values)
                if it
            )
            for nth, values in enumerate(self._counts)
        ]
        bands = (
            f"M{width * at:.1f} 0h{width * it / self.frame.step:.1f}V{HEIGHT}H{width * at:.1f}z"
            for at, it in enumerate(self.series.get(self.gap, ()))
            if it
        )
        return [*paths, "".join(bands)][: len(self.series)]

    def readings(self) -> list[list[str]]:
        steps = zip(*self.series.values(), strict=True)
        return [[self._text(*it) for it in zip(self.series, step, strict=True)] for step in steps]

    def summary(self, name: str) -> str:
        return self._text(name, sum(filter(None, self.series[name])))

    def _text(self, name: str, value: float | None) -> str:
        return duration(round(value or 0)) if name == self.gap else self.show(value)


def of_camera(work: Work, device: str, camera: CameraView, frame: Frame) -> list[Chart]:
    """Returns a chart for each rule that the camera has, or had in that time."""
    by_rule: dict[str, list[CountView]] = {name: [] for name in camera.rules}
    wanted = CountFilter(frame.start, frame.end, frame.step, camera.name)
    for it in count_search.matching(work, [device], wanted):
        if it.seconds == frame.step:
            by_rule.setdefault(it.rule, []).append(it)
    # What is only on its way in the next report is no gap yet.
    is_late = work.now - (camera.reported or work.now) > max(frame.step, 2 * MINUTE)
    until, gap = (work.now, NOT_HEARD) if is_late else (camera.reported or work.now, NOT_WATCHED)
    return [_chart(name, rows, frame, until, gap) for name, rows in by_rule.items()]


def _chart(rule: str, rows: Sequence[CountView], frame: Frame, until: float, gap: str) -> Chart:
    counted: dict[str, Counter[int]] = defaultdict(Counter)
    watched: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for it in rows:
        counted[it.kind][it.time] += it.count
        watched[it.kind][it.time] += it.watched_seconds
    times = range(frame.start, frame.end, frame.step)
    names = _OF_A_ZONE if "entered" in counted else _OF_A_SOUND if "heard" in counted else _OTHERS
    series: dict[str, Values] = {
        names.get(kind, kind.capitalize()): [counted[kind].get(at) for at in times]
        for kind in dict.fromkeys([*names, *counted])
        if kind in counted
    }
    gaps = [
        min(frame.step, until - at) - max((it[at] for it in watched.values()), default=0)
        for at in times
    ]
    if any(shown := [it if it >= LEAST_GAP * frame.step else None for it in gaps]):
        series[gap] = shown
    step = {MINUTE: "minute", HOUR: "hour", DAY: "day"}.get(frame.step) or duration(frame.step)
    empty = "It has no counts from this period."
    return CountChart(
        f"{rule}, per {step}",
        frame,
        series,
        formatting.number,
        bars=True,
        least_top=4,
        empty=empty,
        gap=gap,
    )
