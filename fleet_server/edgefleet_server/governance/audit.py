"""Writes the audit log. An entry is written in the same transaction as its change."""

from collections.abc import Mapping

from sqlalchemy import insert

from edgefleet_server.fleet import Work
from edgefleet_server.store.tables.access import AuditedDevice, AuditEntry

SERVER = "server"
MAX_SUBJECT = 40_000  # Room for a batch of names.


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


def _entry(work: Work, who: str, action: str, subject: str) -> AuditEntry:
    return AuditEntry(at=work.now, who=who, action=action, subject=subject[:MAX_SUBJECT])
