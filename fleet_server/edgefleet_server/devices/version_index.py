"""Keeps each device's running and wanted versions where SQL can filter and count them."""

from enum import Enum
from typing import Any

from edgefleet_ota.assignment import Order
from edgefleet_ota.messages import ModelStatus
from edgefleet_server.fleet import Work
from edgefleet_server.store.tables.devices import Device, DeviceVersion


class Update(str, Enum):
    """The state of a device's update, from the one that most needs an operator to the least."""

    FAILED = "failed"
    FALLBACK = "fallback"
    UPDATING = "updating"
    PENDING = "pending"  # Ordered, and not yet heard from.
    TRIAL = "trial"
    CURRENT = "current"


def note(work: Work, device: Device, model: str, order: Order) -> None:
    status, now = device.status.models.get(model) if device.status else None, device.serving(model)
    version = now.version if now else None
    wanted = order.version or version
    row = next((it for it in work.rows.of(DeviceVersion, device.id) if it.model == model), None)
    if wanted is None:
        if row:
            work.rows.delete(row)
        return
    state = _state(status, order, arrived=version == wanted).value
    target = now.target if now else None
    facts: dict[str, Any] = {"version": version, "target": target, "wanted": wanted, "state": state}
    if row is None:
        work.rows.add(DeviceVersion(device=device.id, model=model, **facts))
    elif any(getattr(row, name) != it for name, it in facts.items()):
        row.sqlmodel_update(facts)


def forget(work: Work, device: Device) -> None:
    for row in work.rows.of(DeviceVersion, device.id):
        work.rows.delete(row)


def _state(status: ModelStatus | None, order: Order, *, arrived: bool) -> Update:
    if status is None or (not arrived and status.attempt < order.attempt):
        return Update.PENDING
    if not arrived:
        return Update.FAILED if status.failure else Update.UPDATING
    if status.fallback:
        return Update.FALLBACK
    return Update.TRIAL if status.phase == "trial" else Update.CURRENT
