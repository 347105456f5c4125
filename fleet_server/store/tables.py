"""The tables of the fleet's present state. Times are seconds since 1970, by the server's clock.

A change here needs a migration: see docs/development.md.
"""

import msgspec
from sqlmodel import Field, Index

from device_targets.profiles import Target
from fleet_server.monitoring.drift import History
from fleet_server.monitoring.stats import Stats
from fleet_server.rollouts.plan import Compared, Finding, Plan
from fleet_server.store.columns import Table, document, large
from ota.assignment import Order
from ota.build_figures import BuildFigures
from ota.comparison import Comparison
from ota.manifest import Scores
from ota.messages import Hello, Installed, Status
from ota.telemetry import Benchmark, Vitals


class User(Table, table=True):
    name: str = Field(primary_key=True)
    role: str
    password: str  # Its hash.
    created: float


class ApiToken(Table, table=True):
    sha256: str = Field(primary_key=True)
    name: str
    role: str
    user: str | None = Field(
        default=None, foreign_key="user.name"
    )  # For a login, whose role rules.
    created: float
    expires: float | None = None


class Visit(Table, table=True):
    """A browser's session, or a link that starts one. It acts as its token, and ends with it."""

    sha256: str = Field(primary_key=True)
    token: str  # Its hash.
    is_link: bool
    expires: float


class Invitation(Table, table=True):
    """What the server keeps of a join token."""

    id: int = Field(default=None, primary_key=True)
    sha256: str = Field(unique=True)
    uses_left: int
    expires: float
    labels: dict[str, str] = document(dict[str, str])
    needs_approval: bool = False
    created: float


class Expected(Table, table=True):
    """Labels for a device that has not enrolled yet."""

    name: str = Field(primary_key=True)
    labels: dict[str, str] = document(dict[str, str])


class Group(Table, table=True):
    name: str = Field(primary_key=True)
    select: dict[str, str] = document(dict[str, str])


class SignedMetadata(Table, table=True):
    role: str = Field(primary_key=True)
    version: int = Field(primary_key=True)
    text: str


class Authority(Table, table=True):
    fingerprint: str = Field(primary_key=True)
    certificate: str
    predecessor: str | None = None
    endorsement: str | None = None  # The same name and key, certified by the predecessor.


class Restoration(Table, table=True):
    at: float = Field(primary_key=True)
    root_version: int


class Release(Table, table=True):
    name: str = Field(primary_key=True)
    version: str = Field(primary_key=True)
    published: float
    withdrawn: float | None = None
    collected: float | None = None
    exported_until: float = 0  # When its last bundle expires.
    # For each key, the values of which a device's label must be one.
    restriction: dict[str, tuple[str, ...]] = document(dict[str, tuple[str, ...]], default={})


class Artifact(Table, table=True):
    name: str = Field(primary_key=True)
    version: str = Field(primary_key=True)
    target: str = Field(primary_key=True)
    manifest: str  # Its hash.
    profile: Target = document(Target)
    requires: tuple[str, ...] = document(tuple[str, ...])
    precision: str
    scores: Scores = document(Scores)
    size: int = large()  # Of the model files.
    # Whether its known answers are free of the user's samples. 0.1.0 did not say.
    synthetic: bool | None = None
    figures: BuildFigures | None = document(BuildFigures, default=None)


class BuilderComparison(Table, table=True):
    """What the builder found by running a release beside an earlier one, on the user's data."""

    name: str = Field(primary_key=True)
    version: str = Field(primary_key=True)
    old: str = Field(primary_key=True)
    found: Comparison = document(Comparison)


class ModelFile(Table, table=True):
    """A file that a release needs, its manifests included."""

    sha256: str = Field(primary_key=True)
    name: str = Field(primary_key=True)
    version: str = Field(primary_key=True)
    tensor_map: str | None = None


class Delta(Table, table=True):
    result: str = Field(primary_key=True)
    base: str = Field(primary_key=True)  # Empty for the result compressed on its own.
    sha256: str = Field(index=True)
    size: int = large()


class Sighting(msgspec.Struct, frozen=True):
    """One run of an agent under a device's identity."""

    instance: str
    counter: int
    returns: int = 0  # How often it has spoken again after another run had.
    clone: bool = False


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
    sightings: tuple[Sighting, ...] = document(tuple[Sighting, ...], default=())  # Oldest first.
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

    def serving(self, model: str) -> Installed | None:
        status = self.status.models.get(model) if self.status else None
        return status.serving if status else None


class Intent(Table, table=True):
    """The order in force for one model on one device."""

    device: str = Field(primary_key=True, foreign_key="device.id")
    model: str = Field(primary_key=True)
    order: Order = document(Order)
    rollout: int | None = Field(foreign_key="rollout.id")


class Standing(Table, table=True):
    """What a device's status and intent say of one model, in a form that SQL can count."""

    device: str = Field(primary_key=True, foreign_key="device.id")
    model: str = Field(primary_key=True)
    version: str | None
    target: str | None
    wanted: str | None
    state: str


class Rollout(Table, table=True):
    id: int = Field(default=None, primary_key=True)
    model: str
    version: str
    plan: Plan = document(Plan)
    state: str = Field(index=True)
    reason: str = ""
    wave: int = 0
    waves: int
    soaking_since: float | None = None
    wave_began: float
    awaits_approval: bool = False
    findings: tuple[Finding, ...] = document(tuple[Finding, ...], default=())  # The latest.
    gist: str = ""  # Of the latest decision, to tell when there is a new one.
    followed: bool = True  # By devices that come to match it later.
    reverting: bool = False
    # With each release that it replaces, as they stood at its start.
    comparisons: tuple[Comparison, ...] = document(tuple[Comparison, ...], default=())
    created: float


class Member(Table, table=True):
    """One device's part in a rollout."""

    __table_args__ = (Index("ix_member_progress", "rollout", "state", "wave", "device"),)

    rollout: int = Field(primary_key=True, foreign_key="rollout.id")
    device: str = Field(primary_key=True, foreign_key="device.id", index=True)
    wave: int
    state: str = "pending"
    reason: str = ""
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
