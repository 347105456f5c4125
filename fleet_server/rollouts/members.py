"""One device's part in a rollout: giving it orders, and following what it reports."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from msgspec.structs import replace
from sqlalchemy import ColumnElement
from sqlmodel import col, func, select

from fleet_server.devices import assignments, standing
from fleet_server.devices.placement import MAX_CHOICES, Placer
from fleet_server.fleet import Work
from fleet_server.rollouts.plan import Compared
from fleet_server.rollouts.replacing import predecessors
from fleet_server.rollouts.states import IN_FLIGHT, UNFINISHED, State, Step
from fleet_server.store.tables.devices import Device
from fleet_server.store.tables.registry import Release
from fleet_server.store.tables.rollouts import Member, Rollout
from ota.assignment import Choice, Order
from ota.messages import MAX_MODELS, Installed, ModelStatus

_STEPS = {"fetching": Step.DOWNLOADING, "proving": Step.PROVING, "shadowing": Step.SHADOWING}
NOTHING_EARLIER = "It has no earlier release to go back to, so it keeps serving this one."


def members_of(
    work: Work, rollout: Rollout, *conditions: Any, page: slice | None = None
) -> list[tuple[Member, Device]]:
    query = select(Member, Device).join(Device).where(Member.rollout == rollout.id, *conditions)
    query = query.order_by(Device.name, Device.id)
    pairs = list(work.db.exec(query.slice(page.start, page.stop) if page else query))
    work.rows.expect(device.id for _, device in pairs)
    return pairs


def count(work: Work, rollout: Rollout, *conditions: Any) -> int:
    query = select(func.count()).select_from(Member).join(Device)
    return work.db.exec(query.where(Member.rollout == rollout.id, *conditions)).one()


def at(*steps: Step) -> ColumnElement[bool]:
    return col(Member.state).in_(steps)


def settle(member: Member, step: Step, reason: str = "") -> None:
    member.state, member.reason = step.value, reason


def order_install(
    work: Work, rollout: Rollout, member: Member, device: Device, placer: Placer
) -> None:
    placement, plan = placer.place(device), rollout.plan
    if not placement.choices:
        settle(member, Step.SKIPPED, placement.why_not)
    elif not assignments.has_room(work, device, rollout.model):
        settle(member, Step.SKIPPED, f"It already has {MAX_MODELS} models, which is the limit.")
    elif plan.shadow and "shadow" not in device.hello.features:
        settle(member, Step.SKIPPED, "Its agent is too old to shadow a release.")
    else:
        member.target, member.compared = placement.choices[0].target, None
        _note_before(member, device.serving(rollout.model), rollout)
        compare = predecessors(work, rollout.model, rollout.version).comparing(
            device, plan, rollout.comparisons, goes_first=_goes_first(work, rollout, member)
        )
        order = Order(
            0, rollout.version, placement.choices, plan.device_limits, False, plan.shadow, compare
        )
        _give(work, rollout, member, device, order)
        settle(member, Step.WAITING)


def end_shadowing(work: Work, rollout: Rollout, member: Member, device: Device) -> None:
    """It need wait no longer for live inputs. A floor that the operator named still holds."""
    intent = assignments.intent_of(work, device, rollout.model)
    compare = intent.order.compare if intent and intent.rollout == rollout.id else None
    if intent and compare and compare.samples and not intent.order.shadow:
        order = replace(intent.order, compare=replace(compare, samples=0))
        _give(work, rollout, member, device, order)
        settle(member, Step.WAITING)


def _goes_first(work: Work, rollout: Rollout, member: Member) -> bool:
    """Whether it must judge the release by its own callers' inputs.

    The first wave does. So does a later one, if no device of its target has: the first may have
    had no release to compare with, or an agent that cannot.
    """
    if rollout.state == State.COMPLETED or member.wave == 0:
        return rollout.state != State.COMPLETED
    if (key := (_goes_first, rollout.id, rollout.wave, member.target)) not in work.remembered:
        query = select(Member).filter_by(rollout=rollout.id, target=member.target)
        query = query.where(at(Step.UPDATED), col(Member.compared).is_not(None))
        done = any(it.compared and it.compared.is_enough for it in work.db.exec(query))
        work.remembered[key] = not done
    return bool(work.remembered[key])


def call_off(
    work: Work, rollout: Rollout, member: Member, device: Device, step: Step, reason: str
) -> None:
    """Stop an install that has not finished. The device keeps what it serves."""
    if member.state in IN_FLIGHT:
        _give(work, rollout, member, device, Order(0))
    settle(member, step, reason)


def order_returns(work: Work, rollout: Rollout) -> None:
    placers = cache(partial(Placer, work, rollout.model))
    for member, device in members_of(work, rollout):
        now = device.serving(rollout.model)
        # One that refused the release, or left it by itself, has nothing to undo.
        undone = member.state == Step.FAILED and (now is None or now.version != rollout.version)
        left_alone = member.state in (Step.SKIPPED, Step.ROLLING_BACK, Step.ROLLED_BACK)
        if not undone and not left_alone and rollout.model not in device.pins:
            _order_return(work, rollout, member, device, placers)
        elif undone:
            standing.refresh(work, device)


def _order_return(
    work: Work, rollout: Rollout, member: Member, device: Device, placers: Callable[[str], Placer]
) -> None:
    """Send a device back to what it had before, unless something later has taken it elsewhere."""
    intent, now = assignments.intent_of(work, device, rollout.model), device.serving(rollout.model)
    has_it = now is not None and now.version == rollout.version
    ours = intent is not None and intent.rollout == rollout.id
    if not ours and not (
        has_it and (not intent or intent.order.version in (None, rollout.version))
    ):
        reached = member.state not in UNFINISHED
        settle(member, Step.SUPERSEDED if reached else Step.CANCELLED, "It is not on this release.")
        return
    before = member.before
    release = before and work.look_up(Release, (rollout.model, before.version))
    if before is None or (release and release.withdrawn):
        _give(work, rollout, member, device, Order(0))
        if has_it:
            settle(member, Step.FAILED, f"{member.reason} {NOTHING_EARLIER}".strip())
        else:
            settle(member, Step.CANCELLED, member.reason)
        return
    # The artifact that it had comes first: it still holds that one, so nothing is downloaded.
    others = placers(before.version).place(device).choices
    choices = tuple(dict.fromkeys((Choice(before.target, before.manifest), *others)))
    order = Order(0, before.version, choices[:MAX_CHOICES], rollback=True)
    _give(work, rollout, member, device, order)
    settle(member, Step.ROLLING_BACK, member.reason if member.state == Step.FAILED else "")


def observe(work: Work, device: Device) -> None:
    """Bring the device's rollouts up to date with its latest status."""
    assert device.status is not None
    parts = {member.rollout: member for member in work.rows.of(Member, device.id)}
    for intent in assignments.intents_of(work, device):
        if not intent.rollout or not (rollout := work.look_up(Rollout, intent.rollout)):
            continue
        member = parts.get(rollout.id) or work.db.get_one(Member, (rollout.id, device.id))
        status = device.status.models.get(intent.model)
        if status and intent.order.attempt < status.attempt <= device.issued:
            work.rows.delete(intent)  # A later order reached it in a bundle, and stands.
            if member.state in (*UNFINISHED, Step.ROLLING_BACK):
                settle(member, Step.SUPERSEDED, "It installed an offline bundle.")
        elif status and status.attempt == intent.order.attempt:
            member.bytes_now = status.bytes_received
            _follow(rollout, member, intent.order, status)
        elif device.status.refusal and member.state in (Step.WAITING, Step.ROLLING_BACK):
            member.reason = device.status.refusal.message


def _follow(rollout: Rollout, member: Member, order: Order, status: ModelStatus) -> None:
    version = status.serving.version if status.serving else None
    if member.state in (Step.SUPERSEDED, Step.SKIPPED):
        return
    if status.agreement and order.version == rollout.version and not order.rollback:
        refused = bool(status.failure and status.failure.code in ("disagrees", "worse"))
        member.compared = Compared(status.agreement, refused)
    if order.version is None:  # Called off. It may have switched before it heard.
        if version == rollout.version and member.state != Step.FAILED:
            stuck = rollout.reverting
            settle(member, Step.FAILED if stuck else Step.UPDATED, NOTHING_EARLIER * stuck)
    elif status.failure:
        settle(member, Step.FAILED, status.failure.message)
    elif order.rollback:
        done = version == order.version
        reason = status.delay.message if status.delay else member.reason
        settle(member, Step.ROLLED_BACK if done else Step.ROLLING_BACK, reason)
    elif status.serving and version == order.version:
        member.target = status.serving.target
        settle(member, Step.UPDATED, status.fallback or "")
    elif status.phase in _STEPS:
        settle(member, _STEPS[status.phase], _progress(status))
    if not order.rollback and not status.failure and member.state in UNFINISHED:
        _note_before(member, status.serving, rollout)


def _progress(status: ModelStatus) -> str:
    if status.phase == "shadowing" and (seen := status.agreement):
        return f"It has compared {seen.compared} of {seen.needed} live inputs."
    return status.delay.message if status.delay else ""


def _note_before(member: Member, installed: Installed | None, rollout: Rollout) -> None:
    if installed and (installed.version != rollout.version or member.before is None):
        member.before = installed


def _give(work: Work, rollout: Rollout, member: Member, device: Device, order: Order) -> None:
    member.bytes_earlier = min(member.bytes_earlier + member.bytes_now, 2**53)
    member.bytes_now = 0
    assignments.give_order(work, device, rollout.model, order, rollout.id)
