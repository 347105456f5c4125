"""Lets the devices of one kind move to a timing's winner in steps, and not all at once.

No gate watches a completed rollout. So one device goes first, and each step has room for twice as
many as came through the last.
"""

from collections import defaultdict

from sqlmodel import select

from edgefleet_ota.messages import Status
from edgefleet_server.devices import timings
from edgefleet_server.devices.inventory import is_online
from edgefleet_server.fleet import Work, once
from edgefleet_server.store.tables.devices import Device, MoveStep

MOST_AT_ONCE = 128
AWAITED_SECONDS = 3600  # A device without callers never ends its trial.


def take_turn(work: Work, device: Device, model: str, version: str, manifest: str) -> bool:
    """Gives the device a place in the step that is under way, if it is online and one is left."""
    kind = timings.kind_of(device.hello)
    if (key := (MoveStep, model, version, kind)) not in work.remembered:
        step = work.db.get(MoveStep, key[1:]) or MoveStep(model=model, version=version, kind=kind)
        work.db.add(step)
        work.remembered[key] = step
    step = work.remembered[key]
    step.winner = manifest
    if not is_online(device, work.now):
        return False
    if len(step.moving) >= step.room:
        step.is_awaited = True
        return False
    step.moving, step.joined = step.moving | {device.id: manifest}, work.now
    return True


def missed(work: Work, status: Status) -> list[str]:
    """The models whose winner a device that has just connected may have yet to get."""
    return [
        model
        for model, it in status.models.items()
        if it.serving
        and (winners := _winners(work).get((model, it.serving.version)))
        and winners != {it.serving.manifest}
    ]


@once
def _winners(work: Work) -> dict[tuple[str, str], set[str]]:
    found = defaultdict(set)
    for model, version, it in work.db.exec(
        select(MoveStep.model, MoveStep.version, MoveStep.winner)
    ):
        found[model, version].add(it)
    return found


def ended_steps(work: Work) -> list[MoveStep]:
    """The steps that others wait for, and that are over."""
    return [
        step
        for step in work.db.exec(select(MoveStep).filter_by(is_awaited=True)).all()
        if step.joined < work.time.ago(AWAITED_SECONDS)
        or all(_has_ended(work.db.get(Device, it), step) for it in step.moving)
    ]


def begin_next(work: Work, step: MoveStep) -> None:
    devices = filter(None, (work.db.get(Device, it) for it in step.moving))
    well = sum(_has_moved(it, step) and is_online(it, work.now) for it in devices)
    step.room, step.moving, step.is_awaited = min(max(2 * well, 1), MOST_AT_ONCE), {}, False


def _has_moved(device: Device, step: MoveStep) -> bool:
    serving = device.serving(step.model)
    return serving is not None and serving.manifest == step.moving[device.id]


def _has_ended(device: Device | None, step: MoveStep) -> bool:
    """Whether the winner has passed its trial there, or failed."""
    status = device.status.models.get(step.model) if device and device.status else None
    if not (device and status):
        return True
    return bool(status.fallback) or (_has_moved(device, step) and status.phase == "steady")
