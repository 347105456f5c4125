"""An assignment: a signed, numbered statement of what one device should run.

Assignments are ordered by (epoch, sequence). A device keeps the highest that it has seen and
refuses a lower one. Only root-signed metadata raises the epoch, so a stolen assignment key cannot
put a device out of the server's reach.
"""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from edgefleet_ota.errors import MisaddressedError, ReplayedError
from edgefleet_ota.formats import FORMAT, Count, Digest, Name
from edgefleet_ota.trust.envelope import Envelope, open_envelope
from edgefleet_ota.trust.fleet import FleetInfo
from edgefleet_targets.profiles import TargetName

Serial = tuple[Count, Count]  # Epoch, sequence.
Threads = Annotated[int, msgspec.Meta(ge=0, le=1024)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


class Limits(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a release must keep to on the device."""

    latency_ms: Positive | None = None  # At the 95th percentile.
    memory_bytes: Count | None = None  # Of the worker. The device's own memory bounds it too.
    trial_seconds: Annotated[float, msgspec.Meta(ge=0)] = 600
    trial_requests: Count = 20
    load_seconds: Positive = 3600  # Building a TensorRT engine can take many minutes.
    request_seconds: Positive = 30  # A worker that takes longer has hung.
    reconnect_seconds: Positive = 300  # For a new agent to reach the server.
    stop_then_start: bool = False  # Where both do not fit. Requests wait while it loads.
    may_refuse: bool = (
        False  # Requests that the old release took. Its contract was meant to change.
    )


class Choice(msgspec.Struct, frozen=True, omit_defaults=True):
    target: TargetName
    manifest: Digest
    threads: Threads = 0  # The fastest on this kind of hardware. The device's own setting wins.


class TimingRequest(msgspec.Struct, frozen=True):
    """Asks a device to time these artifacts of the release that it serves."""

    number: Count  # It answers each once.
    version: Name
    choices: Annotated[tuple[Choice, ...], msgspec.Meta(max_length=6)]


class Shadowing(msgspec.Struct, frozen=True):
    """The new release takes over only if it agrees this well with the old on live inputs."""

    min_agreement: Annotated[float, msgspec.Meta(ge=0, le=1)]
    samples: Annotated[int, msgspec.Meta(ge=1, le=10**9)]


class Comparing(msgspec.Struct, frozen=True, omit_defaults=True):
    """The device holds the new release against the one that it serves, before the switch.

    It always compares their contracts, and their answers to the old release's known inputs.
    """

    exempt: tuple[Name, ...] = ()  # Versions that the fleet has left behind.
    vouched: tuple[Name, ...] = ()  # Labels show it to be no worse than these, however it agrees.
    floor: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None  # For callers' own inputs.
    samples: Count = 0  # Of those, to wait for. With 0, it takes those that are at hand.
    mended: tuple[Name, ...] = ()  # Versions with wrong class names. Only true labels judge these.
    accept_size: bool = False  # It may take pictures of another size.


class Order(msgspec.Struct, frozen=True, omit_defaults=True):
    """What to run for one model. With no choices: stop installing, and keep what is serving."""

    attempt: Count  # A failure or a local rollback holds until an order with another attempt.
    version: Name | None = None
    choices: tuple[Choice, ...] = ()  # Best first.
    limits: Limits = Limits()
    rollback: bool = False  # What it replaces is then not kept as a fallback.
    shadow: Shadowing | None = None
    compare: Comparing | None = None
    remove: bool = False  # Stop serving the model, and delete it.


class Assignment(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    requires: tuple[str, ...] = ()
    device: str
    serial: Serial
    models: dict[Name, Order]  # A model that is not named keeps the order that it has.
    withdrawn: dict[Name, tuple[Name, ...]] = {}
    # Versions that a rollback has taken off this device. None of them is kept as a fallback.
    taken_back: dict[Name, tuple[Name, ...]] = {}
    bytes_per_second: Count | None = None
    benchmark: Count = 0  # When it changes, the device measures its models.
    timings: dict[Name, TimingRequest] = {}
    retire: bool = False  # Delete every model, the settings and the log, for good.


@dataclass(frozen=True)
class VerifiedAssignment:
    assignment: Assignment


def verify_assignment(
    envelope: Envelope, fleet: FleetInfo, device: str, highest_seen: Serial
) -> VerifiedAssignment:
    assignment = open_envelope(envelope, fleet, Assignment)
    if assignment.device != device:
        raise MisaddressedError(
            f"The assignment is for device {assignment.device[:32]}, and this is {device}."
        )
    if assignment.serial < highest_seen:  # Equal is a repeat, and harmless.
        raise ReplayedError(
            f"Assignment {_show(assignment.serial)} is older than {_show(highest_seen)}, "
            "which this device already has."
        )
    if assignment.serial[0] != fleet.epoch:
        raise ReplayedError(
            f"Assignment {_show(assignment.serial)} is not of the fleet's epoch, {fleet.epoch}."
        )
    return VerifiedAssignment(assignment)


def _show(serial: Serial) -> str:
    return f"{serial[0]}.{serial[1]}"
