"""What each device should run, and the signed statement that tells it.

Any change takes the device's next sequence number. An order's attempt is the number at which it
was made, so attempts rise without a counter of their own, through rollouts and bundles alike.
"""

from collections.abc import Iterable, Mapping
from itertools import islice

from msgspec.structs import replace
from sqlmodel import col, select

from edgefleet_ota.assignment import Assignment, Choice, Order
from edgefleet_ota.messages import MAX_MODELS
from edgefleet_ota.trust.envelope import Envelope
from edgefleet_server.devices.placement import MAX_CHOICES, Placer
from edgefleet_server.fleet import Work, once
from edgefleet_server.store.tables.devices import Device, Intent
from edgefleet_server.store.tables.registry import Permit, Release
from edgefleet_server.trust import repository
from edgefleet_targets.profiles import RESERVE

MAX_WITHDRAWN = 256  # The most recent. A device remembers those that it was told before.


def advance(work: Work, device: Device) -> None:
    device.sequence = device.issued = device.issued + 1
    work.to_notify.add(device.id)


def give_order(work: Work, device: Device, model: str, order: Order, rollout: int | None) -> None:
    """Stores a device's order for one model, under a new attempt number."""
    advance(work, device)
    order = replace(order, attempt=device.sequence)
    record_permits(work, device.id, model, order)
    if intent := intent_of(work, device, model):
        intent.order, intent.rollout, intent.timing = order, rollout, None
    else:
        work.rows.add(Intent(device=device.id, model=model, order=order, rollout=rollout))


def drop_order(work: Work, device: Device, intent: Intent) -> None:
    """Deletes a device's order for one model, and tells the device."""
    work.rows.delete(intent)
    advance(work, device)


def intents_of(work: Work, device: Device) -> list[Intent]:
    return work.rows.of(Intent, device.id)


def intent_of(work: Work, device: Device, model: str) -> Intent | None:
    return next((it for it in intents_of(work, device) if it.model == model), None)


def has_room(work: Work, device: Device, model: str) -> bool:
    held = {*_reported(device), *(intent.model for intent in intents_of(work, device))}
    return len(held | {model}) <= MAX_MODELS


def reconsider(work: Work, device: Device) -> None:
    """Chooses a device's artifacts again, after its hardware or runtimes have changed."""
    for intent in intents_of(work, device):
        if intent.order.version and not intent.order.rollback:
            placer = Placer(work, intent.model, intent.order.version)
            choices = placer.place(device, despite_pin=True).choices
            status = device.status.models.get(intent.model) if device.status else None
            has_begun = status is not None and status.attempt >= intent.order.attempt
            # It is then for timings to move it among the artifacts that it was offered.
            stays = has_begun and _ranked(choices) == _ranked(intent.order.choices)
            if choices and choices != intent.order.choices and not stays:
                # A reserve that it may be serving stays on offer, to go back to.
                spare = [
                    it for it in intent.order.choices[:1] if it.target == RESERVE and has_begun
                ]
                offered = {it.manifest: it for it in (*choices, *spare)}
                change_choices(work, device, intent, tuple(offered.values())[:MAX_CHOICES])


def change_choices(work: Work, device: Device, intent: Intent, choices: tuple[Choice, ...]) -> None:
    intent.order = replace(intent.order, choices=choices)
    record_permits(work, device.id, intent.model, intent.order)
    advance(work, device)


def _ranked(choices: Iterable[Choice]) -> set[str]:
    return {it.manifest for it in choices if it.target != RESERVE}


def current(work: Work, device: Device) -> Envelope:
    orders = {intent.model: intent.order for intent in intents_of(work, device)}
    return seal(work, device, device.sequence, orders)


def seal(work: Work, device: Device, sequence: int, orders: Mapping[str, Order]) -> Envelope:
    models = {*orders, *_reported(device)}
    withdrawn: dict[str, tuple[str, ...]] = {}
    for name, version in islice((it for it in _withdrawn(work) if it[0] in models), MAX_WITHDRAWN):
        withdrawn[name] = (*withdrawn.get(name, ()), version)
    assignment = Assignment(
        device=device.id,
        serial=(repository.trust(work).fleet.epoch, sequence),
        models=dict(orders),
        withdrawn=withdrawn,
        taken_back={name: it.taken_back for name, it in device.courses.items() if it.taken_back},
        bytes_per_second=device.bytes_per_second,
        benchmark=device.benchmark,
        timings={it.model: it.timing for it in intents_of(work, device) if it.timing},
        retire=device.retiring,
    )
    return repository.sealed(work, assignment)


def record_permits(work: Work, device_id: str, model: str, order: Order) -> None:
    """Lets a device download an order's files. Call it for every order that is signed or stored."""
    for choice in order.choices:
        row = {"device": device_id, "model": model, "version": order.version}
        work.to_insert.setdefault(Permit, []).append(row | {"manifest": choice.manifest})


@once
def _withdrawn(work: Work) -> list[tuple[str, str]]:
    query = select(Release.name, Release.version).where(col(Release.withdrawn).is_not(None))
    return list(work.db.exec(query.order_by(col(Release.withdrawn).desc())))


def _reported(device: Device) -> list[str]:
    return list(device.status.models) if device.status else []
