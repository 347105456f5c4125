"""Keeps each device's running and wanted versions where SQL can filter and count them."""

from collections.abc import Container
from enum import Enum
from typing import Any

from fleet_server.fleet import Work
from fleet_server.store.tables.devices import Device, Intent, Standing
from fleet_server.store.tables.registry import Release
from fleet_server.store.tables.rollouts import Rollout
from ota.assignment import Order
from ota.messages import ModelStatus


class Update(str, Enum):
    """From the state that most needs an operator to the one that least does."""

    FAILED = "failed"
    FALLBACK = "fallback"
    UPDATING = "updating"
    PENDING = "pending"  # Ordered, and not yet heard from.
    TRIAL = "trial"
    CURRENT = "current"


def refresh(work: Work, device: Device) -> None:
    """After its status has changed, or it has lost an intent, or that has been given up."""
    intents = {intent.model: intent for intent in work.rows.of(Intent, device.id)}
    statuses = device.status.models if device.status else {}
    forget(work, device, keeping={*intents, *statuses})
    for model in {*intents, *statuses}:
        intent = intents.get(model)
        order = intent.order if intent else Order(0, statuses[model].wanted)
        note(work, device, model, Order(0) if _is_given_up(work, model, order, intent) else order)


def note(work: Work, device: Device, model: str, order: Order) -> None:
    if device.revoked:
        return
    status, now = device.status.models.get(model) if device.status else None, device.serving(model)
    version = now.version if now else None
    wanted = order.version or version
    row = next((it for it in work.rows.of(Standing, device.id) if it.model == model), None)
    if wanted is None:
        if row:
            work.rows.delete(row)
        return
    state = _state(status, order, arrived=version == wanted).value
    target = now.target if now else None
    facts: dict[str, Any] = {"version": version, "target": target, "wanted": wanted, "state": state}
    if row:
        row.sqlmodel_update(facts)
    else:
        work.rows.add(Standing(device=device.id, model=model, **facts))


def forget(work: Work, device: Device, keeping: Container[str] = ()) -> None:
    for row in work.rows.of(Standing, device.id):
        if row.model not in keeping:
            work.rows.delete(row)


def _is_given_up(work: Work, model: str, order: Order, intent: Intent | None) -> bool:
    """A device that has left a withdrawn or rolled-back release by itself gets no new order."""
    release = work.look_up(Release, (model, order.version)) if order.version else None
    rollout = work.look_up(Rollout, intent.rollout) if intent and intent.rollout else None
    taken_back = rollout and rollout.reverting and rollout.version == order.version
    return bool(taken_back or (release and release.withdrawn))


def _state(status: ModelStatus | None, order: Order, *, arrived: bool) -> Update:
    if status is None or (not arrived and status.attempt < order.attempt):
        return Update.PENDING
    if not arrived:
        return Update.FAILED if status.failure else Update.UPDATING
    if status.fallback:
        return Update.FALLBACK
    return Update.TRIAL if status.phase == "trial" else Update.CURRENT
