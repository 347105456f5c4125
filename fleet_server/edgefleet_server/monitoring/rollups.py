"""Stores telemetry by the minute, and reads it at whatever span `retention` has left it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import ColumnElement, case, func, or_, select
from sqlmodel import col

from edgefleet_ota.telemetry import Feedback, Metrics, Vitals
from edgefleet_server.domain.stats import Stats, merged
from edgefleet_server.fleet import Work
from edgefleet_server.store import postgres
from edgefleet_server.store.bulk import insert_into, slices, table_of
from edgefleet_server.store.tables.registry import Artifact
from edgefleet_server.store.tables.telemetry import Rollup, Total, Usage

MINUTE, HOUR, DAY = 60, 3600, 86_400
KEPT_FOR = {MINUTE: 3 * HOUR, HOUR: 7 * DAY, DAY: 400 * DAY}
ROWS_AT_ONCE = 1000
_SUMS = ("seconds", "cpu_seconds", "powered_seconds", "joules")

Spanned = type[Rollup | Total | Usage]


class Traffic(NamedTuple):
    device: str
    at: float
    about: Metrics | Feedback
    stats: Stats


def add_traffic(work: Work, reports: list[Traffic]) -> None:
    """Stores reports of traffic. Call it last, as other replicas then wait for the totals."""
    rollups, totals = [], []
    for device, at, about, stats in reports:
        artifact = {"model": about.model, "version": about.version, "target": about.target}
        row = {"span": MINUTE, "start": start_of(at, MINUTE), **artifact}
        rollups.append({**row, "device": device, "stats": stats})
        # Only for what was published, or a device could swell every chart with invented names.
        if work.look_up(Artifact, tuple(artifact.values())):
            totals.append({**row, "stats": replace(stats, classes={}, looks={})})
    _merge_in(work, Rollup, rollups)
    if totals:
        postgres.take_turn_at_totals(work.db)
        _merge_in(work, Total, totals)


def add_vitals(work: Work, reports: list[tuple[str, float, Vitals]]) -> None:
    _add_usage(work, [_usage(*it) for it in reports])


def add_rows(work: Work, model: Spanned, rows: list[dict[str, Any]]) -> None:
    """Stores rows, each merged with any that has its key."""
    if model is Usage:
        _add_usage(work, rows)
    else:
        _merge_in(work, model, rows)


def of_devices(work: Work, since: float, devices: Iterable[str]) -> Iterator[Any]:
    """Streams the rollups that end after `since`, by device. There may be millions."""
    query = select(table_of(Rollup)).where(ends_after(Rollup, since)).order_by(col(Rollup.device))
    query = query.execution_options(yield_per=ROWS_AT_ONCE)
    for some in slices(devices):
        with work.db.connection().execute(query.where(col(Rollup.device).in_(some))) as rows:
            yield from rows


def usage_of(work: Work, since: float, devices: Sequence[str]) -> dict[str, Any]:
    """Returns the sums of each device's time and energy."""
    columns = table_of(Usage).c
    query = select(columns.device, *(func.sum(columns[it]).label(it) for it in _SUMS))
    query = query.where(ends_after(Usage, since), columns.device.in_(devices))
    return {it.device: it for it in work.db.connection().execute(query.group_by(columns.device))}


def ends_after(table: Spanned, moment: float) -> ColumnElement[bool]:
    span, start = col(table.span), col(table.start)
    return or_(*((span == it) & (start > int(moment) - it) for it in KEPT_FOR))


def _usage(device: str, at: float, vitals: Vitals) -> dict[str, Any]:
    seconds = min(vitals.seconds, 3 * DAY)
    powered = 0 if vitals.watts is None else seconds
    return {
        "device": device,
        "span": MINUTE,
        "start": start_of(at, MINUTE),
        "seconds": seconds,
        "cpu_seconds": min(vitals.cpu, 1) * seconds,
        "powered_seconds": powered,
        "joules": min(vitals.watts or 0, 1e6) * powered,
        "celsius": max(vitals.celsius.values(), default=None),
    }


def _add_usage(work: Work, rows: list[dict[str, Any]]) -> None:
    if not rows:
        return
    insert, old = insert_into(work.db, Usage), table_of(Usage).c
    new = insert.excluded
    hotter = old.celsius.is_(None) | (new.celsius > old.celsius)
    changes = {name: old[name] + new[name] for name in _SUMS}
    changes["celsius"] = case((hotter, new.celsius), else_=old.celsius)
    upsert = insert.on_conflict_do_update(table_of(Usage).primary_key, set_=changes)
    work.db.connection().execute(upsert, rows)


def _merge_in(work: Work, model: Spanned, rows: list[dict[str, Any]]) -> None:
    if not rows:
        return
    table, run = table_of(model), work.db.connection().execute
    names = table.primary_key.columns.keys()
    parts, periods = defaultdict(list), defaultdict(set)
    for row in rows:
        parts[tuple(row[name] for name in names)].append(row["stats"])
        periods[row["span"], row["start"]].add(row.get("device"))
    for (span, start), devices in periods.items():
        query = select(*table.primary_key, table.c.stats).filter_by(span=span, start=start)
        for some in slices(devices):
            for *key, stats in run(query.where(table.c.device.in_(some)) if some[0] else query):
                parts.get(tuple(key), []).append(stats)
    insert = insert_into(work.db, model)
    run(
        insert.on_conflict_do_update(table.primary_key, set_={"stats": insert.excluded.stats}),
        [dict(zip(names, key, strict=True), stats=merged(it)) for key, it in parts.items()],
    )


def start_of(at: float, span: int) -> int:
    return int(at // span * span)
