"""Keeps each device's running and wanted versions where SQL can filter and count them."""

from enum import Enum

from sqlmodel import col, delete, select

from fleet_server.fleet import Work
from fleet_server.store.tables import Device, Intent, Release, Rollout, Standing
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
    query = select(Intent).where(Intent.device == device.id)
    intents = {intent.model: intent for intent in work.db.exec(query)}
    statuses = device.status.models if device.status else {}
    forget(work, device)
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
    if wanted is None:
        if row := work.db.get(Standing, (device.id, model)):
            work.db.delete(row)
        return
    state = _state(status, order, arrived=version == wanted).value
    target = now.target if now else None
    work.db.merge(
        Standing(
            device=device.id,
            model=model,
            version=version,
            target=target,
            wanted=wanted,
            state=state,
        )
    )


def forget(work: Work, device: Device) -> None:
    work.db.exec(delete(Standing).where(col(Standing.device) == device.id))


def _is_given_up(work: Work, model: str, order: Order, intent: Intent | None) -> bool:
    """A device that has left a withdrawn or rolled-back release by itself gets no new order."""
    release = work.db.get(Release, (model, order.version)) if order.version else None
    rollout = work.db.get(Rollout, intent.rollout) if intent and intent.rollout else None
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
