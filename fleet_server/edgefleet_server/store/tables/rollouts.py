"""Rollouts, their members and their decisions."""

from sqlmodel import Field, Index

from edgefleet_ota.comparison import Comparison
from edgefleet_ota.messages import Installed
from edgefleet_server.domain.plan import Compared, Finding, Plan
from edgefleet_server.domain.site_tests import Hold
from edgefleet_server.domain.states import State
from edgefleet_server.domain.stats import Stats
from edgefleet_server.store.columns import Table, document, large


class Rollout(Table, table=True):
    """One release on its way to devices.

    Its ticks put what operators did to one model in order, with no clock. 0 is never.
    """

    id: int = Field(default=None, primary_key=True)
    model: str
    version: str
    plan: Plan = document(Plan)
    state: str = Field(index=True)
    reason: str = ""
    wave: int = 0
    waves: int
    soaking_since: float | None = None
    wave_began: float  # 0 until its first wave begins.
    awaits_approval: bool = False
    findings: tuple[Finding, ...] = document(tuple[Finding, ...], default=())  # The latest.
    gist: str = ""  # Of the latest decision, to tell when there is a new one.
    followed: bool = True  # By devices that come to match it later.
    is_pin: bool = False
    reverting: bool = False
    begun_tick: int = 0  # Its start, or a retry after its rollback.
    rollback_tick: int = 0
    # What its group meant when it was rolled back, as a group can be deleted or changed.
    rollback_group: dict[str, str] | None = document(dict[str, str], default=None)
    retry_tick: int = 0
    resume_tick: int = 0  # After a halt.
    # With each release that it replaces, as they stood at its start.
    comparisons: tuple[Comparison, ...] = document(tuple[Comparison, ...], default=())
    held: dict[str, Hold] = document(dict[str, Hold], default={})  # By site.
    created: float

    @property
    def is_being_created(self) -> bool:
        """Whether its members are still being written, or that was cut short."""
        return self.state == State.PAUSED and not self.wave_began

    @property
    def member_tick(self) -> int:
        """The tick of its latest retry or resume, which each member must be brought up to."""
        return max(self.retry_tick, self.resume_tick)


class Member(Table, table=True):
    """One device's part in a rollout."""

    __table_args__ = (Index("ix_member_progress", "rollout", "state", "wave", "device"),)

    rollout: int = Field(primary_key=True, foreign_key="rollout.id")
    device: str = Field(primary_key=True, foreign_key="device.id", index=True)
    wave: int
    state: str = "pending"
    reason: str = ""
    ordered: bool = False  # The device has been told to install the release.
    arrived: bool = False  # The device has served the release, and not failed it.
    tick: int = 0  # The rollout's latest retry or resume that has been applied to it.
    target: str | None = None
    before: Installed | None = document(Installed, default=None)
    bytes_earlier: int = large(default=0)  # Under this rollout's earlier orders.
    bytes_now: int = large(default=0)
    excused: bool = False
    compared: Compared | None = document(Compared, default=None)
    sampled: bool = False  # Its histograms are kept. See `evidence`.
    past: Stats = document(Stats, default=Stats())  # See `Observed`.
    old: Stats = document(Stats, default=Stats())
    new: Stats = document(Stats, default=Stats())


class Decision(Table, table=True):
    id: int = Field(default=None, primary_key=True)
    rollout: int = Field(foreign_key="rollout.id", index=True)
    at: float
    wave: int
    action: str
    sentence: str
    findings: tuple[Finding, ...] = document(tuple[Finding, ...], default=())


class Sweep(Table, table=True):
    """How far the reconciler has got through the devices since a model's history changed."""

    model: str = Field(primary_key=True)
    urgent: bool = False  # Something was taken back.
    online_only: bool = True  # Those go first, and then all.
    after: str = ""  # The last device that is done.
