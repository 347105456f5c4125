"""Corrects the dates that were stored while the clock was ahead.

Left alone, they would keep a lost device online, a muted one muted, a wave soaking and a token
valid, for as long as the clock was wrong by.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Column, Float, Table, bindparam, select
from sqlmodel import SQLModel

from edgefleet_server.domain.timeline import STEADY_SECONDS, ClockError
from edgefleet_server.fleet import Fleet
from edgefleet_server.monitoring import retention
from edgefleet_server.store import tables
from edgefleet_server.store.bulk import slices

ROWS_AT_ONCE = 200
# Every other float column is taken for a date. One that is not never comes near a date's size.
_LEFT_ALONE = {
    "auditentry.at",  # Nobody may change the log.
    "device.certificate_expires",  # This and the next say what was signed.
    "release.exported_until",
    "received.at",  # Some lie ahead on purpose, and are only remembered for longer.
    "restoration.at",  # Sequence numbers were made from it.
    "rulecount.watched",
    "usage.joules",
    "usage.seconds",
    "usage.cpu_seconds",
    "usage.powered_seconds",
}
# These may lie years ahead by right, so they move only with the date of their making.
_MOVES_WITH = {"apitoken.expires": "created", "invitation.expires": "created"}


def steps(fleet: Fleet, mistakes: Sequence[ClockError]) -> Iterator[None]:
    """Corrects the dates, in one short transaction for each step."""
    latest_first = sorted(mistakes, key=lambda it: -it.since)
    for name in tables.names():
        table = SQLModel.metadata.tables[name]
        dates = [it for it in table.c if isinstance(it.type, Float) and str(it) not in _LEFT_ALONE]
        for column in sorted(dates, key=lambda it: str(it) not in _MOVES_WITH):
            yield from _redate(fleet, table, column, latest_first)
    for mistake in latest_first:
        yield from retention.move_back(fleet, mistake.since, mistake.ahead)


def _redate(
    fleet: Fleet, table: Table, column: Column[Any], latest_first: list[ClockError]
) -> Iterator[None]:
    made, keys = table.c[_MOVES_WITH.get(str(column), column.name)], list(table.primary_key)
    query = select(column, made.label("made"), *keys).where(
        made >= latest_first[-1].since - STEADY_SECONDS, column.is_not(None)
    )
    with fleet.read() as work:
        rows = work.db.connection().execute(query).all()
    same = [key == bindparam(f"key_{key.name}") for key in keys]
    # Unless it has been written again since the reading.
    update = table.update().where(*same, column == bindparam("wrong"))
    for some in slices(rows, ROWS_AT_ONCE):
        changes = []
        for value, at, *key in some:
            ahead = next(it.ahead for it in latest_first if at >= it.since - STEADY_SECONDS)
            named = {f"key_{it.name}": part for it, part in zip(keys, key, strict=True)}
            changes.append({"wrong": value, "right": value - ahead, **named})
        with fleet.write() as work:
            work.db.connection().execute(update.values({column: bindparam("right")}), changes)
        yield
