"""Makes one change to many devices: it is checked for all of them, and then written in batches.

Bad input therefore changes nothing. Only a device that really changes is counted and audited.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec
from sqlalchemy import select
from sqlmodel import col

from edgefleet_common.errors import InputError
from edgefleet_server.batches import in_batches
from edgefleet_server.devices import inventory, labels
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.governance import audit
from edgefleet_server.rollouts import audience, pins
from edgefleet_server.store.bulk import slices
from edgefleet_server.store.tables.devices import Device

# All that `Change.alters` may read of a device.
_BRIEF: tuple[Any, ...] = (Device.id, Device.name, Device.labels, Device.granted, Device.pins)
_BRIEF += (Device.approved, Device.revoked)


class Change(ABC):
    action: ClassVar[str]  # In the audit log, as the API names it for one device.

    @abstractmethod
    def alters(self, device: Any) -> bool:
        """Whether the change would alter a device. Raises InputError if it cannot take it."""

    @abstractmethod
    def make(self, work: Work, devices: Sequence[Device]) -> None: ...

    def details(self, device: Device) -> str:
        return ""


@dataclass(frozen=True)
class Label(Change):
    action = "change_device"
    changes: Mapping[str, Mapping[str, str]]  # By device id.

    def alters(self, device: Any) -> bool:
        """Whether a label changes, or an operator confirms one that the device gave itself."""
        changes = self.changes[device.id]
        after = relabelled(device.name, device.labels, changes)
        return after != device.labels or not changes.keys() & after.keys() <= set(device.granted)

    def make(self, work: Work, devices: Sequence[Device]) -> None:
        for device in devices:
            labels.grant(device, self.changes[device.id])
        deciding = audience.deciding_labels(work)
        _catch_up(work, [it for it in devices if deciding & self.changes[it.id].keys()])

    def details(self, device: Device) -> str:
        return msgspec.json.encode({"labels": self.changes[device.id]}).decode()


class Approve(Change):
    action = "approve_device"

    def alters(self, device: Any) -> bool:
        return not device.approved

    def make(self, work: Work, devices: Sequence[Device]) -> None:
        for device in devices:
            audience.approve(work, device)


@dataclass(frozen=True)
class Pin(Change):
    action = "pin_device"
    model: str

    def alters(self, device: Any) -> bool:
        return self.model not in device.pins

    def make(self, work: Work, devices: Sequence[Device]) -> None:
        pins.hold(work, devices, self.model)

    def details(self, device: Device) -> str:
        return self.model


class Unpin(Pin):
    action = "unpin_device"

    def alters(self, device: Any) -> bool:
        return self.model in device.pins

    def make(self, work: Work, devices: Sequence[Device]) -> None:
        for device in devices:
            pins.unpin(work, device, self.model)


class Revoke(Change):
    action = "revoke_device"

    def alters(self, device: Any) -> bool:
        return True

    def make(self, work: Work, devices: Sequence[Device]) -> None:
        for device in devices:
            audience.revoke(work, device)


def relabelled(name: str, held: Mapping[str, str], changes: Mapping[str, str]) -> dict[str, str]:
    """Returns a device's labels after some changes. An empty value removes its label."""
    try:
        return labels.checked({key: it for key, it in {**held, **changes}.items() if it})
    except InputError as error:
        raise InputError(f"{name} cannot have those labels. {error}") from None


def check(work: Work, change: Change, ids: Sequence[str]) -> list[str]:
    """Returns the devices that a change would alter, in the same order."""
    altered: set[str] = set()
    for some in slices(ids):
        rows = work.db.execute(select(*_BRIEF).where(col(Device.id).in_(some)))
        altered.update(it.id for it in rows if not it.revoked and change.alters(it))
    return [it for it in ids if it in altered]


def carry_out(fleet: Fleet, who: str, change: Change, ids: Sequence[str]) -> int:
    """Applies a change in batches, and returns how many devices changed."""
    return in_batches(fleet, ids, lambda work, some: apply(work, who, change, some))


def apply(work: Work, who: str, change: Change, ids: Sequence[str]) -> int:
    """Applies a change to one batch. It checks again, as others may have written meanwhile."""
    try:
        devices = [it for it in inventory.load(work, ids) if not it.revoked and change.alters(it)]
    except InputError as error:
        raise InputError(f"{error} It changed meanwhile, so only some others were done.") from None
    if devices:
        change.make(work, devices)
        subjects = {it.id: f"{it.name} {change.details(it)}".strip() for it in devices}
        audit.record_each(work, who, change.action, subjects)
    return len(devices)


def catch_up(fleet: Fleet, ids: Sequence[str]) -> None:
    """Reconciles devices in batches, after a change that makes other rollouts match them."""
    in_batches(fleet, ids, lambda work, some: _catch_up(work, list(inventory.load(work, some))))


def _catch_up(work: Work, devices: Sequence[Device]) -> int:
    for device in devices:
        audience.catch_up(work, device)
    return len(devices)
