"""Keeps telemetry by the minute, then the hour, then the day, so that the database is bounded."""

from collections import defaultdict
from typing import Any, TypeVar

from msgspec.structs import replace
from sqlmodel import col, delete, select

from fleet_server.fleet import Work
from fleet_server.monitoring.stats import Stats, merged
from fleet_server.store.history import DeviceEvent, Outage, Rollup, Total, Usage
from fleet_server.store.tables import Artifact, Device
from ota.telemetry import Feedback, Metrics, Vitals

MINUTE, HOUR, DAY = 60, 3600, 86_400
KEPT_FOR = {MINUTE: 3 * HOUR, HOUR: 7 * DAY, DAY: 400 * DAY}
ROWS_AT_ONCE = 5000

Row = TypeVar("Row", Rollup, Total, Usage)


def add_traffic(
    work: Work, device: Device, at: float, about: Metrics | Feedback, stats: Stats
) -> None:
    artifact: dict[str, Any] = {
        "model": about.model,
        "version": about.version,
        "target": about.target,
    }
    minute: dict[str, Any] = {"span": MINUTE, "start": _start(at, MINUTE)}
    _merge_in(work, Rollup(device=device.id, stats=stats, **minute, **artifact))
    # Only for what was published, or a device could swell every chart with invented names.
    if work.db.get(Artifact, tuple(artifact.values())):
        _merge_in(work, Total(stats=replace(stats, classes={}, looks={}), **minute, **artifact))


def add_vitals(work: Work, device: Device, at: float, vitals: Vitals) -> None:
    seconds = min(vitals.seconds, 3 * DAY)
    powered = 0 if vitals.watts is None else seconds
    usage = Usage(
        device=device.id,
        span=MINUTE,
        start=_start(at, MINUTE),
        seconds=seconds,
        cpu_seconds=min(vitals.cpu, 1) * seconds,
        powered_seconds=powered,
        joules=min(vitals.watts or 0, 1e6) * powered,
        celsius=max(vitals.celsius.values(), default=None),
    )
    _merge_in(work, usage)


def compact(work: Work) -> bool:
    """One bounded step. True if there may be more to do."""
    more = _coarsen(work, Rollup) | _coarsen(work, Total) | _coarsen(work, Usage)
    horizon = work.now - KEPT_FOR[DAY]
    for table in (Rollup, Total, Usage):
        work.db.exec(delete(table).where(col(table.span) == DAY, col(table.start) < horizon))
    work.db.exec(delete(DeviceEvent).where(col(DeviceEvent.at) < horizon))
    work.db.exec(delete(Outage).where(col(Outage.ended) < horizon))
    return more


def traffic(
    work: Work, since: float, *, device: str | None = None, model: str | None = None
) -> list[Rollup]:
    """Each row that ends after `since`."""
    query = select(Rollup).where(Rollup.start > since - DAY, Rollup.start + Rollup.span > since)
    query = query.where(Rollup.device == device) if device else query
    return list(work.db.exec(query.where(Rollup.model == model) if model else query))


def by_device(rows: list[Rollup]) -> dict[str, Stats]:
    parts = defaultdict(list)
    for row in rows:
        parts[row.device].append(row.stats)
    return {device: merged(stats) for device, stats in parts.items()}


def _coarsen(work: Work, table: type[Row]) -> bool:
    more = False
    for span, coarser in ((MINUTE, HOUR), (HOUR, DAY)):
        query = select(table).where(table.span == span, table.start < work.now - KEPT_FOR[span])
        rows = work.db.exec(query.limit(ROWS_AT_ONCE)).all()
        for row in rows:
            fields: dict[str, Any] = {
                **dict(row),
                "span": coarser,
                "start": _start(row.start, coarser),
            }
            _merge_in(work, table(**fields))
            work.db.delete(row)
        more |= len(rows) == ROWS_AT_ONCE
    return more


def _merge_in(work: Work, row: Row) -> None:
    key = {
        column.name: getattr(row, column.name)
        for column in row.metadata.tables[str(row.__tablename__)].primary_key
    }
    if earlier := work.db.get(type(row), key):
        earlier.absorb(row)
    else:
        work.db.add(row)


def _start(at: float, span: int) -> int:
    return int(at // span * span)
