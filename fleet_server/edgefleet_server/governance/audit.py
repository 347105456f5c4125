"""Writes the audit log. An entry is written in the same transaction as its change."""

from collections.abc import Mapping

from sqlalchemy import insert
from sqlmodel import col, select

from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.store.tables.access import AuditedDevice, AuditEntry

SERVER = "server"
MAX_SUBJECT = 40_000  # Room for a batch of names.
HOUR = 3600


def record(work: Work, who: str, action: str, subject: str, device: str | None = None) -> None:
    """Adds an entry. `device` is the id of the device that it is about."""
    if device:
        record_each(work, who, action, {device: subject})
    else:
        work.db.add(_entry(work, who, action, subject))


def record_each(work: Work, who: str, action: str, subjects: Mapping[str, str]) -> None:
    """Adds an entry for each device. `subjects` are by device id."""
    entries = {device: _entry(work, who, action, it) for device, it in subjects.items()}
    work.db.add_all(entries.values())
    work.db.flush()
    links = [{"entry": entry.id, "device": device} for device, entry in entries.items()]
    work.db.execute(insert(AuditedDevice), links)


def is_recent(work: Work, who: str, action: str, subject: str, seconds: float = HOUR) -> bool:
    """Whether the log has the same entry from so recently."""
    same = select(AuditEntry.at).filter_by(who=who, action=action, subject=subject)
    last = work.db.exec(same.order_by(col(AuditEntry.id).desc()).limit(1)).first()
    return last is not None and 0 <= work.now - last < seconds


def record_hourly(
    fleet: Fleet, who: str, action: str, subject: str, device: str | None = None
) -> None:
    """Adds an entry for a request that comes by the hundred, at most once an hour."""
    with fleet.read() as work:
        if is_recent(work, who, action, subject):
            return
    with fleet.write() as work:
        if not is_recent(work, who, action, subject):
            record(work, who, action, subject, device)


def _entry(work: Work, who: str, action: str, subject: str) -> AuditEntry:
    return AuditEntry(at=work.now, who=who, action=action, subject=subject[:MAX_SUBJECT])
