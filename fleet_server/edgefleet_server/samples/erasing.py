"""Erases samples, when someone asks or when their time is over.

The files go first. If the rest is cut short, the sample is still listed, and can be deleted again.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from sqlmodel import col, func, select

from edgefleet_common.units import duration
from edgefleet_server.alerting.alerts import raise_alert, resolve
from edgefleet_server.batches import purge
from edgefleet_server.domain.timeline import DAY
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.governance import audit
from edgefleet_server.samples import contents
from edgefleet_server.samples.keeping import NO_ROOM
from edgefleet_server.samples.labels import LABELLED
from edgefleet_server.store.bulk import slices
from edgefleet_server.store.tables.alerts import Alert
from edgefleet_server.store.tables.samples import (
    ErasedSample,
    SampleReceipt,
    StoredSample,
)

AT_ONCE = 100
EXPIRING = "samples_expiring"  # An alert's code.
NOTICE_SECONDS = PARTIAL_SECONDS = 7 * DAY
RECEIPT_SECONDS = 365 * DAY

_IS_LABELLED = col(StoredSample.state) == LABELLED


def count(work: Work, conditions: Sequence[Any]) -> tuple[int, int]:
    """Counts the samples, and those of them that are labelled."""
    query = select(func.count(), func.count().filter(_IS_LABELLED)).select_from(StoredSample)
    total, labelled = work.db.exec(query.where(*conditions)).one()
    return total, labelled


def steps(fleet: Fleet, conditions: Sequence[Any]) -> Iterator[list[StoredSample]]:
    """Erases the samples that meet the conditions, and yields each batch when it is gone."""
    query = select(StoredSample).where(*conditions).limit(AT_ONCE)
    while True:
        with fleet.sample_files.changing():
            with fleet.read() as work:
                rows = list(work.db.exec(query))
            if not rows:
                return
            fleet.sample_files.drop(*(name for it in rows for name in (it.file, it.thumbnail)))
            with fleet.write() as work:
                _delete_rows(work, rows)
        yield rows


def erase(fleet: Fleet, conditions: Sequence[Any], most: int) -> None:
    """Erases samples with every trace of them, until about `most` are gone."""
    done = 0
    for rows in steps(fleet, conditions):
        for device in {it.device for it in rows}:  # It may be sending one of them again.
            fleet.sample_files.drop_partial(device=device)
        fleet.database.priority.give_way()
        if (done := done + len(rows)) >= most:
            break
    with fleet.write() as work:
        resolve(work, NO_ROOM)  # The next refusal raises it again.
    fleet.database.empty_log(tries=10)


def expire(fleet: Fleet) -> Iterator[None]:
    """Erases what is past its retention. Labelled samples go only after a week's notice."""
    with fleet.read() as work:
        old = col(StoredSample.received) < work.time.ago(fleet.settings.sample_seconds)
    due = [[old, ~_IS_LABELLED]] if fleet.settings.sample_seconds else []
    erased = 0
    for conditions in (*due, *_labelled_and_due(fleet)):
        for rows in steps(fleet, conditions):
            erased += len(rows)
            yield
    if erased:
        with fleet.write() as work:
            if not audit.is_recent(work, audit.SERVER, "expire_samples", "", DAY):
                audit.record(work, audit.SERVER, "expire_samples", "")
    yield from purge(fleet, SampleReceipt, SampleReceipt.at < work.time.ago(RECEIPT_SECONDS))
    for path in fleet.sample_files.partial.glob("*/*"):
        with suppress(FileNotFoundError):
            if abs(time.time() - path.stat().st_mtime) > PARTIAL_SECONDS:
                path.unlink()
    fleet.database.empty_log()  # Also for a deletion that a long reading kept from doing so.


def drop_strays(fleet: Fleet) -> None:
    """Deletes the files of samples whose rows a crash kept from being stored."""
    names = set(fleet.sample_files.names())
    with fleet.sample_files.changing():
        fleet.sample_files.drop_drafts()
        with fleet.read() as work:
            known = _numbers_by_file(work)
        fleet.sample_files.drop(*(it for it in names if it.removesuffix(".jpg") not in known))


def forget_fileless(fleet: Fleet) -> None:
    """Finishes, in a restored server, the deletions that went on while its backup was made."""
    names = set(fleet.sample_files.names())
    with fleet.read() as work:
        gone = [number for name, number in _numbers_by_file(work).items() if name not in names]
    for some in slices(gone):
        list(steps(fleet, [col(StoredSample.number).in_(some)]))


def _numbers_by_file(work: Work) -> dict[str, int]:
    rows = work.db.exec(select(StoredSample.device, StoredSample.own_id, StoredSample.number))
    return {f"{device}-{own_id}": number for device, own_id, number in rows}


def _delete_rows(work: Work, rows: Sequence[StoredSample]) -> None:
    contents.erase(work, [it.number for it in rows])
    work.to_insert[ErasedSample] = [{"device": it.device, "own_id": it.own_id} for it in rows]


def _labelled_and_due(fleet: Fleet) -> list[list[Any]]:
    """Gives notice of the labelled samples that will soon go, and selects those that may go now."""
    seconds = fleet.settings.labelled_sample_seconds
    subject = f"after {duration(seconds)}"  # Another retention needs a notice of its own.
    with fleet.read() as work:
        near = col(StoredSample.received) < work.time.ago(max(0, seconds - NOTICE_SECONDS))
        soon = count(work, [near])[1] if seconds else 0
        notices = work.db.exec(select(Alert).filter_by(code=EXPIRING, resolved=None)).all()
    if not (soon or notices):
        return []
    with fleet.write() as work:
        for it in notices:
            if not soon or it.subject != subject:
                resolve(work, EXPIRING, subject=it.subject)
        if soon:
            message = (
                f"Labelled samples are kept for {duration(seconds)}, so {soon:,} will be erased "
                "within a week. Export them, or raise the server's --labelled-retention."
            )
            raise_alert(work, EXPIRING, message, subject=subject, lasting=True)
        noticed = work.time.ago(NOTICE_SECONDS)
        is_due = soon and any(it.subject == subject and it.raised < noticed for it in notices)
        return [[col(StoredSample.received) < work.time.ago(seconds), _IS_LABELLED]] * bool(is_due)
