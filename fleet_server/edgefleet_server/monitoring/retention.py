"""Turns minutes of telemetry into hours, and hours into days, and at last deletes the days.

Age counts only the time that the server has run, so a wrong clock can cost no history.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, cast

from sqlalchemy import select
from sqlmodel import col

from edgefleet_server.batches import delete_rows, purge
from edgefleet_server.fleet import Fleet
from edgefleet_server.monitoring import rollups, rule_counts
from edgefleet_server.monitoring.rollups import DAY, HOUR, KEPT_FOR, MINUTE, Spanned
from edgefleet_server.store.bulk import AT_ONCE, table_of
from edgefleet_server.store.tables.cameras import RuleCount
from edgefleet_server.store.tables.telemetry import DeviceEvent, Outage, Rollup, Total, Usage

_Kept = Spanned | type[RuleCount]
_TABLES: tuple[Spanned, ...] = (Rollup, Total, Usage)


def compact(fleet: Fleet) -> Iterator[None]:
    """Merges and deletes old telemetry, in one short transaction for each step."""
    time = fleet.timekeeper.read()
    before = {span: int(time.ago(seconds)) for span, seconds in KEPT_FOR.items()}
    for table in _TABLES:
        for span, coarser in ((MINUTE, HOUR), (HOUR, DAY)):
            yield from _move(fleet, table, span, col(table.start) < before[span], coarser)
        yield from purge(fleet, table, col(table.span) == DAY, col(table.start) < before[DAY])
    yield from purge(fleet, DeviceEvent, col(DeviceEvent.at) < before[DAY])
    yield from purge(fleet, Outage, col(Outage.ended) < before[DAY])
    with fleet.read() as work:
        oldest, start = rule_counts.oldest_kept(work), col(RuleCount.start)
    for span, coarser in pairwise(oldest):
        yield from _move(fleet, RuleCount, span, start < oldest[span], coarser)
    yield from purge(fleet, RuleCount, col(RuleCount.span) == DAY, start < oldest[DAY])


def move_back(fleet: Fleet, since: float, seconds: float) -> Iterator[None]:
    """Moves back the telemetry that was dated from `since` on by a clock `seconds` ahead."""
    tables: tuple[_Kept, ...] = (*_TABLES, RuleCount)
    for table in tables:
        for span in rule_counts.KEPT_FOR if table is RuleCount else KEPT_FOR:
            wrong = col(table.start) > int(max(since - span, fleet.clock()))
            yield from _move(fleet, table, span, wrong, span, seconds)


def _move(
    fleet: Fleet, model: _Kept, span: int, chosen: Any, new_span: int, back: float = 0
) -> Iterator[None]:
    table = table_of(model)
    query = select(table).where(table.c.span == span, chosen).order_by(table.c.start).limit(AT_ONCE)
    while True:
        with fleet.write() as work:
            if not (rows := [dict(it) for it in work.db.connection().execute(query).mappings()]):
                return
            delete_rows(work, table, rows)
            moved = [
                row | {"span": new_span, "start": rollups.start_of(row["start"] - back, new_span)}
                for row in rows
            ]
            if model is RuleCount:
                rule_counts.add_rows(work, moved)
            else:
                rollups.add_rows(work, cast(Spanned, model), moved)
        yield
