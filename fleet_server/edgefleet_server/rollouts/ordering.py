"""Gives a device the order that takes it to what it should run, unless it has that order."""

from msgspec.structs import replace
from sqlmodel import col, select

from edgefleet_ota.assignment import Choice, Limits, Order
from edgefleet_server.devices import assignments
from edgefleet_server.devices.placement import MAX_CHOICES
from edgefleet_server.domain.states import IN_FLIGHT, State, Step
from edgefleet_server.fleet import Work
from edgefleet_server.rollouts import replacing
from edgefleet_server.rollouts.history import place
from edgefleet_server.rollouts.members import (
    at,
    join_last_wave_if_skipped,
    note_before,
    set_step,
)
from edgefleet_server.rollouts.rule import DesiredRelease
from edgefleet_server.rollouts.situation import Situation
from edgefleet_server.rollouts.status_changes import installing_member
from edgefleet_server.store.tables.devices import Intent
from edgefleet_server.store.tables.rollouts import Member, Rollout

_LOOKED_AT = 1000  # Of the devices that have compared a release, from the earliest waves.


def has_failed(situation: Situation, intent: Intent) -> bool:
    status = situation.status
    return bool(status and status.attempt == intent.order.attempt and status.failure)


def order_if_needed(work: Work, situation: Situation, desired: DesiredRelease | None) -> None:
    intent = assignments.intent_of(work, situation.device, situation.history.model)
    ordered = intent.order.version if intent else None
    live = intent is not None and not has_failed(situation, intent)
    if desired and desired.installs and desired.rollout:
        member = situation.members[desired.rollout.id]
        if intent and member is installing_member(situation, intent) and member.state in IN_FLIGHT:
            if member.wave < desired.rollout.wave or desired.rollout.state == State.COMPLETED:
                end_shadowing(work, situation, intent)
        else:
            _install(work, situation, desired.rollout, member)
    elif desired and desired.version != situation.serving:
        status = situation.status
        by_a_bundle = (
            not intent and status and status.wanted == desired.version and not status.failure
        )
        if not (by_a_bundle or (live and ordered == desired.version)):
            _go_to(work, situation, desired, situation.serving)
    elif intent and ordered not in (None, situation.serving) and (live or situation.is_pinned):
        serving = situation.serving
        # It may have switched already, and must then not wait to be heard before it goes back.
        if serving and situation.is_taken_back(ordered) and not situation.is_taken_back(serving):
            _go_to(work, situation, desired or DesiredRelease(serving), ordered)
        else:
            _give(work, situation, Order(0), intent.rollout)


def end_shadowing(work: Work, situation: Situation, intent: Intent) -> None:
    """Tells a device to stop waiting for live inputs, unless the operator named a floor."""
    order, member = intent.order, installing_member(situation, intent)
    if member and order.compare and order.compare.samples and not order.shadow:
        order = replace(order, compare=replace(order.compare, samples=0))
        _give(work, situation, order, intent.rollout)
        set_step(member, Step.WAITING)


def _install(work: Work, situation: Situation, rollout: Rollout, member: Member) -> None:
    device, plan = situation.device, rollout.plan
    placement = place(work, device, rollout.model, rollout.version, rollout)
    choices, now = placement.choices, device.serving(rollout.model)
    # A pin on the release that it serves changes nothing, whatever a timing has found since.
    if rollout.is_pin and now and now.manifest in {it.manifest for it in placement.suited}:
        intent = assignments.intent_of(work, device, rollout.model)
        given = (it for it in (intent.order.choices if intent else ()) if it.target == now.target)
        own = Choice(now.target, now.manifest, next((it.threads for it in given), 0))
        choices = (own, *(it for it in choices if it.manifest != now.manifest))[:MAX_CHOICES]
    join_last_wave_if_skipped(member, rollout)
    member.target, member.compared, member.ordered = choices[0].target, None, True
    note_before(member, device.serving(rollout.model), rollout.version)
    first = _goes_first(work, rollout, member)
    compare = replacing.comparing(situation, plan, rollout.comparisons, goes_first=first)
    order = Order(0, rollout.version, choices, plan.device_limits, False, plan.shadow, compare)
    _give(work, situation, order, rollout.id)
    set_step(member, Step.WAITING)


def _go_to(work: Work, situation: Situation, desired: DesiredRelease, leaving: str | None) -> None:
    """Orders a release that has proved itself, and which is therefore compared with nothing."""
    device, model = situation.device, situation.history.model
    had = [it.before for it in situation.members.values()]
    had += [device.serving(model)]
    # The artifact that it had comes first: it may still hold that one, and download nothing.
    own = [
        Choice(it.target, it.manifest) for it in had[::-1] if it and it.version == desired.version
    ]
    others = place(work, device, model, desired.version, None).choices
    choices = tuple({it.manifest: it for it in (*own[:1], *others)}.values())[:MAX_CHOICES]
    back = situation.is_taken_back(leaving)
    undone = [
        it.id
        for it in situation.history.rollouts.values()
        if back and it.version == leaving and it.id in situation.members
    ]
    limits = desired.rollout.plan.device_limits if desired.rollout else Limits()
    order = Order(0, desired.version, choices, limits, rollback=back)
    _give(work, situation, order, undone[0] if undone else None)


def _goes_first(work: Work, rollout: Rollout, member: Member) -> bool:
    """Whether a device must judge the release by its own callers' inputs.

    The first wave does. So does a later one, if no device of its target has: the first may have
    had no release to compare with, or an agent that cannot.
    """
    if rollout.state == State.COMPLETED or member.wave == 0:
        return rollout.state != State.COMPLETED
    if (key := (_goes_first, rollout.id, rollout.wave, member.target)) not in work.remembered:
        query = select(col(Member.compared)).filter_by(rollout=rollout.id, target=member.target)
        query = query.where(at(Step.UPDATED), col(Member.compared).is_not(None))
        found = work.db.exec(query.order_by(col(Member.wave)).limit(_LOOKED_AT))
        work.remembered[key] = not any(it and it.is_enough for it in found)
    return bool(work.remembered[key])


def _give(work: Work, situation: Situation, order: Order, rollout: int | None) -> None:
    if member := situation.members.get(rollout or 0):
        member.bytes_earlier = min(member.bytes_earlier + member.bytes_now, 2**53)
        member.bytes_now = 0
    assignments.give_order(work, situation.device, situation.history.model, order, rollout)
