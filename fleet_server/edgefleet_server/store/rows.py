"""Devices' own rows, read for hundreds of devices at once and kept until the transaction ends.

Code can then treat one device at a time without a query for each. Within a transaction, rows of
these tables must be added and deleted through here.
"""

from collections.abc import Iterable
from typing import Any, TypeVar

from sqlalchemy import inspect, true
from sqlalchemy.orm import defer
from sqlmodel import Session, col, select

from edgefleet_server.store.bulk import slices
from edgefleet_server.store.tables.alerts import Alert
from edgefleet_server.store.tables.devices import DeviceVersion, Intent
from edgefleet_server.store.tables.remote import SettingsOfDevice
from edgefleet_server.store.tables.rollouts import Member
from edgefleet_server.store.tables.telemetry import Outage

Row = TypeVar("Row", Intent, DeviceVersion, Member, Outage, Alert, SettingsOfDevice)

# Which of a device's rows still matter.
_LIVE: dict[type, Any] = {
    Intent: true(),
    DeviceVersion: true(),
    Member: true(),
    SettingsOfDevice: true(),
    Outage: col(Outage.ended).is_(None),
    Alert: col(Alert.resolved).is_(None),
}
_EVIDENCE: Any = (Member.past, Member.old, Member.new)  # Large, and read by the judge alone.
_OPTIONS: dict[type, list[Any]] = {Member: [*map(defer, _EVIDENCE)]}


class Rows:
    def __init__(self, db: Session) -> None:
        self._db = db
        self._batch_of: dict[str, list[str]] = {}
        self._held: dict[type, dict[str | None, list[Any]]] = {table: {} for table in _LIVE}

    def expect(self, devices: Iterable[str]) -> None:
        """Names devices whose rows are to be read together, when any of them is asked for."""
        for some in slices(devices):
            self._batch_of |= dict.fromkeys(some, some)

    def of(self, table: type[Row], device: str) -> list[Row]:
        held = self._held[table]
        if device not in held:
            wanted = [it for it in self._batch_of.get(device, [device]) if it not in held]
            query = select(table).where(col(table.device).in_(wanted), _LIVE[table])
            rows = self._db.exec(query.options(*_OPTIONS.get(table, ()))).all()
            held.update({it: [] for it in wanted})
            for row in rows:
                held[row.device].append(row)
        return list(held[device])

    def forget(self, devices: Iterable[str]) -> None:
        """Drops devices' cached rows, to free memory or after SQL has written them."""
        for device in devices:
            self._batch_of.pop(device, None)
            for held in self._held.values():
                held.pop(device, None)

    def add(self, row: Row) -> None:
        self._db.add(row)
        self._held[type(row)].get(row.device, []).append(row)

    def delete(self, row: Row) -> None:
        held = self._held[type(row)].get(row.device, [])
        held[:] = [it for it in held if it is not row]
        if inspect(row, raiseerr=True).pending:
            self._db.flush()
        self._db.delete(row)
