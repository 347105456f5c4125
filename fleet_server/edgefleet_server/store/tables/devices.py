"""Devices: how they join, when they were online, and what each runs and has been told to run."""

import msgspec
from sqlmodel import Field, Index

from edgefleet_ota.assignment import Order, Serial, TimingRequest
from edgefleet_ota.messages import Hello, Installed, SiteScore, Status
from edgefleet_ota.telemetry import Benchmark, Vitals
from edgefleet_ota.timing import Timing
from edgefleet_server.domain.drift import History
from edgefleet_server.store.columns import Table, document, large


class StoredJoinToken(Table, table=True):
    """What the server keeps of a join token."""

    __tablename__ = "invitation"

    id: int = Field(default=None, primary_key=True)
    sha256: str = Field(unique=True)
    uses_left: int
    expires: float
    labels: dict[str, str] = document(dict[str, str])
    needs_approval: bool = False
    created: float


class ExpectedDevice(Table, table=True):
    """Labels for a device that has not enrolled yet."""

    __tablename__ = "expected"

    name: str = Field(primary_key=True)
    labels: dict[str, str] = document(dict[str, str])


class Group(Table, table=True):
    name: str = Field(primary_key=True)
    select: dict[str, str] = document(dict[str, str])


class AgentRun(msgspec.Struct, frozen=True):
    """One run of an agent under a device's identity."""

    instance: str
    counter: int
    returns: int = 0  # How often it has spoken again after another run had.
    clone: bool = False


class OutsideRelease(msgspec.Struct, frozen=True):
    """A release that came to a device outside any rollout: by a bundle, or by its own rollback."""

    version: str
    after: int  # The last rollout that it overrides.
    tick: int = 0  # A rollback from before this does not take it back.
    attempt: int = 0  # Of the bundle's order.
    served: bool = True  # Not while the bundle is still being installed.


class BundleTest(msgspec.Struct, frozen=True):
    """How a bundle's release did on the device's own labelled samples."""

    version: str
    tick: int  # When the bundle was made.
    score: SiteScore
    refused: bool


class SeenRemoval(msgspec.Struct, frozen=True):
    id: int
    issued: int  # The device's highest sequence number at the time.
    brought: tuple[str, ...] = ()  # Versions that have come since, outside any rollout.


class LocalHistory(msgspec.Struct, frozen=True, omit_defaults=True):
    """What has happened to one model on one device that no rollout records."""

    served: str | None = None  # The version that it was last seen to serve.
    found: tuple[OutsideRelease, ...] = ()  # Newest first.
    exported: tuple[OutsideRelease, ...] = ()  # The bundles that were made for it, newest first.
    tested: tuple[BundleTest, ...] = ()  # The latest for each version, newest first.
    lost: tuple[int, int, int] | None = None  # A lost server's attempts lie between two; the tick.
    left: dict[str, int] = {}  # The tick at which it went back from each version by itself.
    refused: dict[str, int] = {}  # The tick at which it failed to go back to each version.
    refused_attempt: int = 0  # The last order that is counted in `refused`.
    taken_back: tuple[str, ...] = ()  # The fallbacks that it has been told to drop.
    withdrawals: int = 0  # How many of the model's it has been told of.
    removal: SeenRemoval | None = None  # The latest that covers it.
    removed_after: int = 0  # The last rollout before a removal that only a lost server knew of.


class Device(Table, table=True):
    # The rows are wide. Lists are sorted, filtered and counted from this index alone.
    __table_args__ = (
        Index("ix_device_list", "revoked", "name", "id", "approved", "online_until", "last_seen"),
    )

    id: str = Field(primary_key=True)
    name: str = Field(index=True)
    labels: dict[str, str] = document(dict[str, str])
    granted: tuple[str, ...] = document(tuple[str, ...], default=())  # Keys that an operator set.
    pins: tuple[str, ...] = document(tuple[str, ...], default=())  # Models.
    courses: dict[str, LocalHistory] = document(dict[str, LocalHistory], default={})  # By model.
    approved: bool = True
    public_key: str = Field(unique=True)
    certificate: str = ""
    authority: str = ""  # The fingerprint of the CA that signed it.
    certificate_expires: float = 0
    enrolled: float
    revoked: float | None = None
    muted_until: float = Field(default=0, index=True)  # For flooding the broker.
    bytes_per_second: int | None = large(default=None)

    hello: Hello = document(Hello)
    hello_digest: str = ""
    status: Status | None = document(Status, default=None)
    sightings: tuple[AgentRun, ...] = document(tuple[AgentRun, ...], default=())  # Oldest first.
    last_seen: float | None = None
    online_until: float = 0
    missed: bool = False  # An alert says that it is offline.
    vitals: Vitals | None = document(Vitals, default=None)
    benchmarks: tuple[Benchmark, ...] = document(tuple[Benchmark, ...], default=())  # Newest first.
    benchmarks_done: int = large(default=0)
    # For drift, under MODEL or MODEL/CAMERA.
    windows: dict[str, History] = document(dict[str, History], default={})
    imported_through: str | None = None  # The last telemetry record that came in a file.

    sequence: int = large(default=0)  # Of the assignment that it should have.
    benchmark: int = large(default=0)  # The sequence at which one was last asked for.
    issued: int = large(default=0)  # The highest used, offline bundles included.
    settings_serial: Serial = document(Serial, default=(0, 0))  # Of those that it should have.
    has_commands: bool = False  # Some wait for it.
    retiring: bool = False  # It is to wipe itself, and is then revoked.

    def serving(self, model: str) -> Installed | None:
        status = self.status.models.get(model) if self.status else None
        return status.serving if status else None


class Intent(Table, table=True):
    """The order in force for one model on one device."""

    device: str = Field(primary_key=True, foreign_key="device.id")
    model: str = Field(primary_key=True)
    order: Order = document(Order)
    rollout: int | None = Field(foreign_key="rollout.id")
    timing: TimingRequest | None = document(TimingRequest, default=None)


class DeviceTiming(Table, table=True):
    """A device was asked to time a release for its kind of hardware, or refused the winner."""

    model: str = Field(primary_key=True)
    version: str = Field(primary_key=True)
    kind: str = Field(primary_key=True)  # A hash of what decides its speed.
    device: str = Field(primary_key=True, foreign_key="device.id")
    hardware: str  # The kind, in words.
    number: int = large()  # Of the request. 0 if there was none.
    asked: float
    found: Timing | None = document(Timing, default=None)
    refused: dict[str, str] = document(dict[str, str], default_factory=dict)  # Why, by target.
    # Devices are yet to be reconciled for its answer, or for the lack of one.
    is_open: bool = Field(default=True, index=True)


class MoveStep(Table, table=True):
    """The devices of one kind that are moving to a timing's winner."""

    model: str = Field(primary_key=True)
    version: str = Field(primary_key=True)
    kind: str = Field(primary_key=True)
    winner: str = ""  # Its manifest.
    room: int = 1
    moving: dict[str, str] = document(dict[str, str], default_factory=dict)  # To which manifest.
    joined: float = 0  # When the last of them did.
    is_awaited: bool = False  # A device has found no room in it.


class DeviceVersion(Table, table=True):
    """What a device's status and intent say of one model, in a form that SQL can count."""

    __tablename__ = "standing"

    device: str = Field(primary_key=True, foreign_key="device.id")
    model: str = Field(primary_key=True)
    version: str | None
    target: str | None
    wanted: str | None
    state: str


class ConnectionChange(msgspec.Struct, frozen=True, array_like=True):
    at: float
    code: str


class ConnectionLog(Table, table=True):
    """When one device last came online and went offline, oldest first."""

    device: str = Field(primary_key=True, foreign_key="device.id")
    changes: tuple[ConnectionChange, ...] = document(tuple[ConnectionChange, ...], default=())
