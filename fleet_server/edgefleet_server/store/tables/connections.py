"""When devices came online and went offline."""

import msgspec
from sqlmodel import Field

from edgefleet_server.store.columns import Table, document


class ConnectionChange(msgspec.Struct, frozen=True, array_like=True):
    at: float
    code: str


class ConnectionLog(Table, table=True):
    """One device's latest changes, oldest first."""

    device: str = Field(primary_key=True, foreign_key="device.id")
    changes: tuple[ConnectionChange, ...] = document(tuple[ConnectionChange, ...], default=())
