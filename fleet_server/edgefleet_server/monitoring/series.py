"""Telemetry in even steps of time, for charts."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sqlmodel import col, func, select

from edgefleet_server.domain.stats import Stats, merged
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring.rollups import DAY, HOUR, KEPT_FOR, MINUTE
from edgefleet_server.store.tables.telemetry import Rollup, Total, Usage

STEPS = (MINUTE, 2 * MINUTE, 5 * MINUTE, HOUR, 3 * HOUR, DAY, 7 * DAY)
MIN_STEPS, MAX_STEPS = 12, 72


@dataclass(frozen=True)
class Frame:
    """The time axis of a chart: `count` even steps from `start`."""

    start: int
    step: int
    count: int

    @classmethod
    def covering(cls, since: float, until: float, now: float) -> "Frame":
        """Makes a frame with the finest steps that are still kept for the whole period."""
        finest = next((span for span, kept in KEPT_FOR.items() if since >= now - kept), DAY)
        fitting = (it for it in STEPS if it >= finest and until - since <= MAX_STEPS * it)
        step = next(fitting, STEPS[-1])
        count = min(max(MIN_STEPS, -int((since - until) // step)), MAX_STEPS)
        return cls((int(until // step) + 1 - count) * step, step, count)

    @property
    def end(self) -> int:
        return self.start + self.count * self.step

    def sort(self, timed: Iterable[tuple[int, Any]]) -> list[list[Any]]:
        steps: list[list[Any]] = [[] for _ in range(self.count)]
        for at, item in timed:
            steps[(at - self.start) // self.step].append(item)
        return steps


def fleet_traffic(
    work: Work,
    frame: Frame,
    model: str = "",
    *,
    target: str = "",
    version: str = "",
    except_version: str = "",
) -> list[Stats]:
    """Returns the whole fleet's traffic in each step. An empty filter leaves nothing out."""
    wanted = {"model": model, "target": target, "version": version}
    query = select(Total.start, col(Total.stats)).where(*_within(Total, frame))
    query = query.filter_by(**{name: it for name, it in wanted.items() if it})
    query = query.where(Total.version != except_version) if except_version else query
    return list(map(merged, frame.sort(work.db.exec(query).all())))


def first_traffic(work: Work) -> int | None:
    """Returns when the oldest traffic that is still kept began."""
    return work.db.exec(select(func.min(Total.start))).one()


def by_target(work: Work, since: float, model: str, version: str) -> dict[str, Stats]:
    query = select(Total.target, col(Total.stats)).where(
        Total.start >= since, Total.model == model, Total.version == version
    )
    parts = defaultdict(list)
    for target, stats in work.db.exec(query):
        parts[target].append(stats)
    return {target: merged(stats) for target, stats in parts.items()}


def device_traffic(work: Work, frame: Frame, device: str, model: str) -> list[list[Rollup]]:
    query = select(Rollup).where(Rollup.device == device, Rollup.model == model)
    return frame.sort((it.start, it) for it in work.db.exec(query.where(*_within(Rollup, frame))))


def device_usage(work: Work, frame: Frame, device: str) -> list[Usage]:
    query = select(Usage).where(Usage.device == device, *_within(Usage, frame))
    totals = [Usage() for _ in range(frame.count)]
    steps = frame.sort((it.start, it) for it in work.db.exec(query))
    for total, rows in zip(totals, steps, strict=True):
        for row in rows:
            total.absorb(row)
    return totals


def _within(table: type[Total | Rollup | Usage], frame: Frame) -> list[Any]:
    return [col(table.start) >= frame.start, col(table.start) < frame.end]
