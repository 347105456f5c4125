"""Lists and counts alerts."""

from sqlmodel import col, func, select

from edgefleet_server.alerting.alerts import OPEN
from edgefleet_server.fleet import Work
from edgefleet_server.store.results import Results
from edgefleet_server.store.tables.alerts import Alert


def matching(
    work: Work, *, everything: bool = False, code: str = "", device: str = ""
) -> Results[Alert]:
    """Finds open alerts, newest first. With `everything`, it finds those that have ended too."""
    query = select(Alert).where(*() if everything else OPEN).order_by(col(Alert.id).desc())
    query = query.where(Alert.code == code) if code else query
    return Results(work.db, query.where(Alert.device == device) if device else query)


def newest_of_each_kind(work: Work) -> list[tuple[Alert, int]]:
    """Returns the newest open alert with each code, and how many with that code are open."""
    waiting = select(Alert).where(*OPEN).subquery()
    query = select(func.count(), func.max(waiting.c.id)).group_by(waiting.c.code)
    found = work.db.exec(query.order_by(func.max(waiting.c.id).desc())).all()
    return [(work.db.get_one(Alert, newest), count) for count, newest in found]
