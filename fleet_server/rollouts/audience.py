"""Who is in a rollout: those selected at its start, and those that come to match it later.

Where rollouts of one model overlap, the later one takes the device.
"""

from collections.abc import Collection, Sequence

from sqlmodel import col, select

from fleet_server.devices import assignments, inventory, labels
from fleet_server.devices.placement import Placement, Placer
from fleet_server.errors import ConflictError
from fleet_server.fleet import Work, once
from fleet_server.monitoring.alerts import resolve
from fleet_server.rollouts import members, pacing, waves
from fleet_server.rollouts.plan import Plan
from fleet_server.rollouts.states import OPEN, UNFINISHED, State, Step
from fleet_server.store.bulk import slices
from fleet_server.store.tables.devices import Device
from fleet_server.store.tables.registry import Release
from fleet_server.store.tables.rollouts import Member, Rollout
from ota.formats import COMPARE


def divide(
    work: Work, release: str, plan: Plan, devices: Sequence[Device], placed: dict[str, Placement]
) -> dict[str, int]:
    """The wave of each device that has an artifact."""
    model = release.partition(":")[0]
    candidates = [
        waves.Candidate(
            device.id,
            choices[0].target,
            inventory.is_online(device, work.now),
            COMPARE in device.hello.features and device.serving(model) is not None,
        )
        for device in devices
        if (choices := placed[device.id].choices)
    ]
    return waves.divide(candidates, plan.waves, release)


def new_member(rollout: Rollout, device: Device, wave: int, placement: Placement) -> Member:
    member = Member(rollout=rollout.id, device=device.id, wave=wave)
    if placement.choices:
        member.target = placement.choices[0].target
    else:
        members.settle(member, Step.SKIPPED, placement.why_not)
    return member


def supersede(
    work: Work, model: str, devices: Collection[str], before: int, step: Step = Step.SUPERSEDED
) -> None:
    query = select(Rollout, Member, Device).select_from(Rollout).join(Member).join(Device)
    query = query.where(Rollout.model == model, Rollout.id < before)
    unfinished = col(Member.state).in_([*UNFINISHED, Step.ROLLING_BACK])
    reason = "A later rollout has it." if step is Step.SUPERSEDED else "It is pinned."
    for some in slices(devices):
        work.rows.expect(some)
        chosen = query.where(unfinished, col(Member.device).in_(some))
        for rollout, member, device in work.db.exec(chosen).all():
            members.call_off(work, rollout, member, device, step, reason)


def catch_up(work: Work, device: Device) -> None:
    """For each model, join the latest completed rollout that matches, and any open one after it."""
    if device.revoked or not device.approved:
        return
    settled: set[str] = set()
    for rollout in _to_follow(work):
        if rollout.model not in settled and _follow(work, rollout, device):
            settled.add(rollout.model)


def approve(work: Work, device: Device) -> None:
    device.approved = True
    resolve(work, "approval", device)
    catch_up(work, device)


def selected(work: Work, plan: Plan) -> list[Device]:
    """At least one."""
    if devices := inventory.select_devices(work, plan.select, plan.group):
        return devices
    wanted = [
        *map("=".join, plan.select.items()),
        *([f"the group {plan.group}"] if plan.group else []),
    ]
    if wanted:
        raise ConflictError(
            f"No device matches {' and '.join(wanted)}. See `edgefleet device list`."
        )
    raise ConflictError("No device is enrolled. Start with `edgefleet token create`.")


@once
def _to_follow(work: Work) -> Sequence[Rollout]:
    query = select(Rollout).where(
        col(Rollout.state).in_([*OPEN, State.COMPLETED]), ~col(Rollout.reverting)
    )
    return work.db.exec(query.order_by(col(Rollout.id).desc())).all()


def _follow(work: Work, rollout: Rollout, device: Device) -> bool:
    """True if no earlier rollout of the model need be looked at."""
    member, intent = (
        work.db.get(Member, (rollout.id, device.id)),
        assignments.intent_of(work, device, rollout.model),
    )
    if intent and (intent.rollout or 0) > rollout.id:
        return True
    if not rollout.followed:
        return intent is not None and intent.rollout == rollout.id
    finished, plan = rollout.state == State.COMPLETED, rollout.plan
    if member and member.state != Step.SKIPPED:
        return finished or member.wave <= rollout.wave
    release = work.db.get_one(Release, (rollout.model, rollout.version))
    wanted = all(
        labels.matches(device, it) for it in labels.selectors(work, plan.select, plan.group)
    )
    if not wanted or release.withdrawn or release.collected:
        return False
    placement = Placer(work, rollout.model, rollout.version, plan.limits).place(device)
    work.db.merge(new_member(rollout, device, rollout.waves - 1, placement))
    due = bool(placement.choices) and (finished or rollout.wave == rollout.waves - 1)
    if due:
        supersede(work, rollout.model, [device.id], rollout.id)
    if due and finished:
        pacing.order_due(work, rollout, Member.device == device.id)
    return due
