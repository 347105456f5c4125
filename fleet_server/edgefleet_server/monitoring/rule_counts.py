"""Stores the cameras' states, and their rules' counts at the span that is kept for their age."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlmodel import col, select

from edgefleet_ota.counts import CameraReport, Series
from edgefleet_ota.formats import digest_of
from edgefleet_server.domain import dating
from edgefleet_server.domain.dating import Dating
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring.rollups import DAY, HOUR, MINUTE, start_of
from edgefleet_server.store.bulk import insert_into, slices, table_of
from edgefleet_server.store.tables.cameras import CamerasOfDevice, RuleCount
from edgefleet_server.store.tables.devices import Device

log = logging.getLogger(__name__)

QUARTER = 15 * MINUTE
KEPT_FOR = {MINUTE: 2 * DAY, QUARTER: 15 * DAY, HOUR: 90 * DAY, DAY: 400 * DAY}
MAX_SERIES_A_DAY = 6000  # For one device: its most rules and kinds, changed three times.

_TABLE = table_of(RuleCount)


class Arrived(NamedTuple):
    device: Device
    report: CameraReport
    at: float  # This and the next are as `dating.date` takes them.
    is_guess: bool


def add(work: Work, arrivals: Sequence[Arrived], sent: float) -> None:
    """Stores reports, which must come in the order in which each device made them."""
    known: dict[str, CamerasOfDevice] = {}
    for some in slices({it.device.id for it in arrivals}):
        query = select(CamerasOfDevice).where(col(CamerasOfDevice.device).in_(some))
        known |= {it.device: it for it in work.db.exec(query)}
    limits, rows = oldest_kept(work), list[dict[str, Any]]()
    for device, report, at, is_guess in arrivals:
        if (row := known.get(device.id)) is None:
            row = known[device.id] = CamerasOfDevice(device=device.id, through=device.enrolled)
            work.db.add(row)
        before = Dating(row.shift, row.through)
        row.shift, row.through = dating.date(before, report, at, sent, is_guess=is_guess)
        row.states = report.states or row.states
        for series in report.series:
            if _has_room(row, series, int(work.now // DAY)):
                rows += _rows_of(device.id, series, row.shift, sent, limits)
            else:
                log.warning("%s has changed its rules too often to count them today.", device.name)
    add_rows(work, rows)


def add_rows(work: Work, rows: list[dict[str, Any]]) -> None:
    """Stores rows, each added to any that has its key."""
    if rows:
        insert = insert_into(work.db, RuleCount)
        sums = {name: _TABLE.c[name] + insert.excluded[name] for name in ("events", "watched")}
        upsert = insert.on_conflict_do_update(_TABLE.primary_key, set_=sums)
        work.db.connection().execute(upsert, rows)


def oldest_kept(work: Work) -> dict[int, int]:
    """Returns when the rows of each span begin. None of the next span is ever cut in two."""
    coarser = dict(zip(KEPT_FOR, [*list(KEPT_FOR)[1:], DAY], strict=True))
    return {span: start_of(work.time.ago(kept), coarser[span]) for span, kept in KEPT_FOR.items()}


def _has_room(row: CamerasOfDevice, series: Series, day: int) -> bool:
    """Whether a device is within its series for the day. Invented names would fill the disk."""
    seen = set(row.series if row.day == day else ())
    named = {
        digest_of(
            repr((series.camera, series.model, series.version, rule, it.setup, kind)).encode()
        )[:12]
        for rule, it in series.rules.items()
        for kind in it.kinds
    }
    if len(seen | named) > MAX_SERIES_A_DAY:
        return False
    if named - seen:
        row.day, row.series = day, tuple(seen | named)
    return True


def _rows_of(
    device: str, series: Series, shift: int, sent: float, limits: dict[int, int]
) -> Iterator[dict[str, Any]]:
    about = {"camera": series.camera, "model": series.model, "version": series.version}
    for number, watched in enumerate(series.watched):
        at = min(series.start + shift + number * MINUTE, sent)
        span = next((span for span, oldest in limits.items() if at >= oldest), None)
        for rule, counts in series.rules.items() if span else ():
            events = {kind: sum(it[number : number + 1]) for kind, it in counts.kinds.items()}
            if span and (watched or any(events.values())):
                row = {"device": device, "span": span, "start": start_of(at, span), **about}
                row |= {"rule": rule, "setup": counts.setup, "watched": watched}
                yield from (row | {"kind": kind, "events": it} for kind, it in events.items())
