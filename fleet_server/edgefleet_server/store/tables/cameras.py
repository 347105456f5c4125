"""What devices have reported of their cameras."""

from sqlmodel import Field, Index

from edgefleet_ota.counts import CameraState
from edgefleet_server.store.columns import Table, document, large


class RuleCount(Table, table=True):
    """One rule's events of one kind, over a span of time in which its camera was watched."""

    __table_args__ = (Index("ix_rulecount_period", "span", "start"),)

    device: str = Field(primary_key=True, foreign_key="device.id")
    span: int = Field(primary_key=True)
    start: int = large(primary_key=True)
    camera: str = Field(primary_key=True)
    rule: str = Field(primary_key=True)
    kind: str = Field(primary_key=True)
    model: str = Field(primary_key=True)
    version: str = Field(primary_key=True)
    setup: str = Field(primary_key=True)  # See `RuleCounts`.
    events: int = large()
    watched: float  # Seconds.


class CamerasOfDevice(Table, table=True):
    """A device's cameras as it last reported them."""

    device: str = Field(primary_key=True, foreign_key="device.id")
    states: dict[str, CameraState] = document(dict[str, CameraState], default={})
    shift: int = large(default=0)  # This and the next are a `Dating`.
    through: float
    # A digest of each series that it has reported on one day, to bound their number.
    day: int = 0
    series: tuple[str, ...] = document(tuple[str, ...], default=())
