"""What devices have reported."""

from sqlmodel import Field, Index

from edgefleet_server.domain.stats import Stats
from edgefleet_server.store.columns import Table, document, large


class Received(Table, table=True):
    """A telemetry record that has been counted, and that its device may still repeat."""

    device: str = Field(primary_key=True, foreign_key="device.id")
    record: str = Field(primary_key=True)
    at: float


class Rollup(Table, table=True):
    """One artifact's work on one device, over a minute, an hour or a day."""

    __table_args__ = (Index("ix_rollup_period", "span", "start"),)

    device: str = Field(primary_key=True, foreign_key="device.id")
    span: int = Field(primary_key=True)
    start: int = large(primary_key=True)
    model: str = Field(primary_key=True)
    version: str = Field(primary_key=True)
    target: str = Field(primary_key=True)
    stats: Stats = document(Stats)


class Total(Table, table=True):
    """One artifact's work on the whole fleet, over the same spans, so that a chart reads little."""

    start: int = large(primary_key=True)
    span: int = Field(primary_key=True)
    model: str = Field(primary_key=True)
    version: str = Field(primary_key=True)
    target: str = Field(primary_key=True)
    stats: Stats = document(Stats)


class Usage(Table, table=True):
    """One device's vital signs, over the same spans."""

    __table_args__ = (Index("ix_usage_period", "span", "start"),)

    device: str = Field(default="", primary_key=True, foreign_key="device.id")
    span: int = Field(default=0, primary_key=True)
    start: int = large(default=0, primary_key=True)
    seconds: float = 0
    cpu_seconds: float = 0
    powered_seconds: float = 0  # With a power sensor.
    joules: float = 0
    celsius: float | None = None  # The highest.

    def absorb(self, other: "Usage") -> None:
        self.seconds += other.seconds
        self.cpu_seconds += other.cpu_seconds
        self.powered_seconds += other.powered_seconds
        self.joules += other.joules
        self.celsius = max(
            (it for it in (self.celsius, other.celsius) if it is not None), default=None
        )


class DeviceEvent(Table, table=True):
    id: int = large(default=None, primary_key=True)
    device: str = Field(foreign_key="device.id", index=True)
    at: float = Field(index=True)
    code: str
    message: str
    model: str | None = None
    version: str | None = None


class Outage(Table, table=True):
    """A time in which a model ran on a fallback."""

    id: int = Field(default=None, primary_key=True)
    device: str = Field(foreign_key="device.id", index=True)
    model: str
    version: str
    target: str
    began: float
    ended: float | None = None
