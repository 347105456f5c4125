"""Devices' own rows, read for hundreds of devices at once and kept until the transaction ends.

Code can then treat one device at a time without a query for each. Within a transaction, rows of
these tables must be added and deleted through here.
"""

from collections.abc import Iterable
from typing import Any, TypeVar

from sqlalchemy import exists, inspect, true
from sqlmodel import Session, col, select

from fleet_server.store.bulk import slices
from fleet_server.store.tables.alerts import Alert
from fleet_server.store.tables.devices import Intent, Standing
from fleet_server.store.tables.rollouts import Member
from fleet_server.store.tables.telemetry import Outage

Row = TypeVar("Row", Intent, Standing, Member, Outage, Alert)

# Which of a device's rows still matter.
_LIVE: dict[type, Any] = {
    Intent: true(),
    Standing: true(),
    Member: exists().where(
        col(Intent.device) == Member.device, col(Intent.rollout) == Member.rollout
    ),
    Outage: col(Outage.ended).is_(None),
    Alert: col(Alert.resolved).is_(None),
}


class Rows:
    def __init__(self, db: Session) -> None:
        self._db = db
        self._company: dict[str, list[str]] = {}
        self._held: dict[type, dict[str | None, list[Any]]] = {table: {} for table in _LIVE}

    def expect(self, devices: Iterable[str]) -> None:
        """Asking about one of these then reads its neighbours' rows too."""
        for some in slices(devices):
            self._company |= dict.fromkeys(some, some)

    def of(self, table: type[Row], device: str) -> list[Row]:
        held = self._held[table]
        if device not in held:
            wanted = [it for it in self._company.get(device, [device]) if it not in held]
            query = select(table).where(col(table.device).in_(wanted), _LIVE[table])
            rows = self._db.exec(query).all()
            held.update({it: [] for it in wanted})
            for row in rows:
                held[row.device].append(row)
        return list(held[device])

    def add(self, row: Row) -> None:
        self._db.add(row)
        self._held[type(row)].get(row.device, []).append(row)

    def delete(self, row: Row) -> None:
        held = self._held[type(row)].get(row.device, [])
        held[:] = [it for it in held if it is not row]
        if inspect(row, raiseerr=True).pending:
            self._db.flush()
        self._db.delete(row)
