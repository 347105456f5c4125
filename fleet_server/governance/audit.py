"""Who did what. An entry is written in the same transaction as the deed."""

from fleet_server.fleet import Work
from fleet_server.store.tables.access import AuditEntry

SERVER = "server"
MAX_SUBJECT = 2000


def record(work: Work, who: str, action: str, subject: str) -> None:
    work.db.add(AuditEntry(at=work.now, who=who, action=action, subject=subject[:MAX_SUBJECT]))
