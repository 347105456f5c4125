"""Every table. Times are seconds since 1970, by the server's clock.

A change here needs a migration: see docs/development.md.
"""

from typing import Any

import msgspec
from sqlmodel import Field, Index, SQLModel, UniqueConstraint

from device_targets.profiles import Target
from fleet_server.store.columns import document, large
from ota.assignment import Limits, Order
from ota.manifest import Scores
from ota.messages import Hello, Installed, Status
from ota.telemetry import Benchmark, Feedback, Summary, Vitals


class Table(SQLModel):
    model_config = SQLModel.model_config | {"arbitrary_types_allowed": True}


class ApiToken(Table, table=True):
    sha256: str = Field(primary_key=True)
    name: str
    created: float


class Invitation(Table, table=True):
    """What the server keeps of a join token."""

    sha256: str = Field(primary_key=True)
    uses_left: int
    expires: float
    labels: dict[str, str] = document(dict[str, str])
    created: float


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


class ModelFile(Table, table=True):
    """A published file, of which a device may ask for a delta."""

    sha256: str = Field(primary_key=True)
    name: str = Field(primary_key=True)
    tensor_map: str | None = None


class Delta(Table, table=True):
    result: str = Field(primary_key=True)
    base: str = Field(primary_key=True)  # Empty for the result compressed on its own.
    sha256: str
    size: int = large()


class Sighting(msgspec.Struct, frozen=True):
    """One run of an agent under a device's identity."""

    instance: str
    counter: int
    returns: int = 0  # How often it has spoken again after another run had.
    clone: bool = False


class Device(Table, table=True):
    id: str = Field(primary_key=True)
    name: str = Field(index=True)
    labels: dict[str, str] = document(dict[str, str])
    public_key: str = Field(unique=True)
    certificate: str = ""
    authority: str = ""  # The fingerprint of the CA that signed it.
    certificate_expires: float = 0
    enrolled: float
    revoked: float | None = None
    bytes_per_second: int | None = large(default=None)

    hello: Hello = document(Hello)
    hello_digest: str = ""
    status: Status | None = document(Status, default=None)
    sightings: tuple[Sighting, ...] = document(tuple[Sighting, ...], default=())  # Oldest first.
    last_seen: float | None = None
    online_until: float = 0
    imported_through: str | None = None  # The last telemetry record that came in a file.

    sequence: int = large(default=0)  # Of the assignment that it should have.
    benchmark: int = large(default=0)  # The sequence at which one was last asked for.
    issued: int = large(default=0)  # The highest used, offline bundles included.


class Intent(Table, table=True):
    """The order in force for one model on one device."""

    device: str = Field(primary_key=True, foreign_key="device.id")
    model: str = Field(primary_key=True)
    order: Order = document(Order)
    rollout: int = Field(foreign_key="rollout.id")


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    select: dict[str, str] = {}
    waves: tuple[str, ...] = ("100%",)
    soak_seconds: float = 0
    min_samples: int = 0
    limits: Limits = Limits()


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
    failures_accepted: int = 0
    reverting: bool = False
    created: float


class Member(Table, table=True):
    """One device's part in a rollout."""

    rollout: int = Field(primary_key=True, foreign_key="rollout.id")
    device: str = Field(primary_key=True, foreign_key="device.id", index=True)
    wave: int
    state: str = "pending"
    reason: str = ""
    target: str | None = None
    before: Installed | None = document(Installed, default=None)
    bytes_earlier: int = large(default=0)  # Under this rollout's earlier orders.
    bytes_now: int = large(default=0)
    samples: int = large(default=0)  # Requests that the new release has answered.


class Report(Table, table=True):
    """One artifact's work on one device over one period."""

    __table_args__: Any = (Index("ix_report_device_at", "device", "at"),)

    device: str = Field(primary_key=True, foreign_key="device.id")
    record: str = Field(primary_key=True)
    at: float = Field(index=True)
    model: str
    version: str
    target: str
    runtime: str
    processor: str
    seconds: float
    requests: int = large()
    errors: int = large()
    latency: dict[int, int] = document(dict[int, int])
    memory_bytes: int = large()
    stages: dict[str, dict[int, int]] = document(dict[str, dict[int, int]])
    summary: Summary | None = document(Summary, default=None)


class Measurement(Table, table=True):
    """A device's vital signs, a count of true labels, or a benchmark."""

    __table_args__: Any = (Index("ix_measurement_device_kind_at", "device", "kind", "at"),)

    device: str = Field(primary_key=True, foreign_key="device.id")
    record: str = Field(primary_key=True)
    at: float = Field(index=True)
    kind: str
    body: Vitals | Feedback | Benchmark = document(Vitals | Feedback | Benchmark)


class DeviceEvent(Table, table=True):
    __table_args__: Any = (UniqueConstraint("device", "record", name="uq_event_record"),)

    id: int = Field(default=None, primary_key=True)
    device: str = Field(foreign_key="device.id")
    record: str
    at: float = Field(index=True)
    code: str
    message: str
    model: str | None = None
    version: str | None = None


class Alert(Table, table=True):
    id: int = Field(default=None, primary_key=True)
    code: str
    device: str | None = Field(default=None, foreign_key="device.id", index=True)
    message: str
    raised: float
    acknowledged: float | None = None
