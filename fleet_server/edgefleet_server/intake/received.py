"""Remembers which telemetry records have been counted, for as long as one may come again."""

from collections.abc import Collection, Iterator

from sqlalchemy import bindparam, func, select

from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.store.bulk import insert_into, slices, table_of
from edgefleet_server.store.tables.telemetry import Received

# A device repeats only its oldest batch, so once it has moved on, only a late copy can come.
REMEMBERED_SECONDS = 3600
REMEMBERED_FROM_A_FILE_SECONDS = 400 * 86_400

Key = tuple[str, str]  # A device, and its id for a record.

_TABLE = table_of(Received)
_OF_DEVICE = _TABLE.c.device == bindparam("sender")
_EARLIER = _TABLE.c.at < bindparam("moment")


def note(work: Work, records: Collection[Key], *, in_a_file: bool) -> set[Key]:
    """Those that are new."""
    if not records:
        return set()
    run = work.db.connection().execute
    at = work.now + (REMEMBERED_FROM_A_FILE_SECONDS if in_a_file else 0)
    insert = insert_into(work.db, Received).on_conflict_do_nothing()
    rows = [{"device": device, "record": record, "at": at} for device, record in records]
    new = set(map(tuple, run(insert.returning(_TABLE.c.device, _TABLE.c.record), rows)))
    if repeats := [{"sender": it[0], "id": it[1], "moment": at} for it in records if it not in new]:
        again = _TABLE.update().where(_OF_DEVICE, _TABLE.c.record == bindparam("id"), _EARLIER)
        run(again.values(at=bindparam("moment")), repeats)
    return new


def forget_old(fleet: Fleet) -> Iterator[None]:
    """What came long before a device's latest batch. That one stays, however long it is away."""
    with fleet.read() as work:
        horizon = func.max(_TABLE.c.at) - REMEMBERED_SECONDS
        query = select(_TABLE.c.device.label("sender"), horizon.label("moment"))
        query = query.where(_TABLE.c.at <= work.time.trusted).group_by(_TABLE.c.device)
        due = work.db.connection().execute(query.having(func.min(_TABLE.c.at) < horizon)).all()
    for some in slices(due):
        with fleet.write(devices=[it.sender for it in some]) as work:
            delete = _TABLE.delete().where(_OF_DEVICE, _EARLIER)
            work.db.connection().execute(delete, [it._asdict() for it in some])
        yield
