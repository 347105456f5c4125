"""Derives a device's step in each rollout of a model from the rule. No I/O.

An install that has ended stays as history, until its release is taken back.
"""

from edgefleet_server.domain.states import (
    BROUGHT_AGAIN,
    BYPASSED,
    IN_FLIGHT,
    OPEN,
    TAKEN_BY_LATER,
    UNFINISHED,
    State,
    Step,
)
from edgefleet_server.domain.stats import Stats
from edgefleet_server.rollouts.members import has_refused, join_last_wave_if_skipped, set_step
from edgefleet_server.rollouts.ordering import has_failed
from edgefleet_server.rollouts.rule import DesiredRelease, gives_way
from edgefleet_server.rollouts.situation import Situation
from edgefleet_server.store.tables.devices import Intent
from edgefleet_server.store.tables.rollouts import Member, Rollout

NOTHING_EARLIER = "It has no earlier release to go back to, so it keeps serving this one."
_PINNED = "It is pinned."


def new_member(rollout: Rollout, device: str) -> Member:
    """Makes a member that counts as skipped, until `derive` gives it a step."""
    return Member(
        rollout=rollout.id,
        device=device,
        wave=rollout.waves - 1,
        state=Step.SKIPPED.value,
        tick=rollout.member_tick,
    )


def to_join(situation: Situation, desired: DesiredRelease | None) -> list[Rollout]:
    """Returns the rollouts that a device must become a member of.

    They are the later ones that match it, the one that it follows, and a rollback that moves it.
    """
    joining: list[Rollout] = []
    if situation.serving and situation.is_taken_back(situation.serving):
        joining += filter(None, [situation.rollback_of(situation.serving)])
    if desired and desired.installs and desired.rollout:
        joining.append(desired.rollout)
    floor = _rank(situation, desired)
    for rollout in situation.history.rollouts.values() if situation.device.approved else ():
        if rollout.id <= floor:
            break
        if not situation.is_undone(rollout) and rollout.version not in situation.history.collected:
            joining += [rollout] * situation.is_wanted_by(rollout)
    return [it for it in {it.id: it for it in joining}.values() if it.id not in situation.members]


def apply_verbs(situation: Situation) -> None:
    """Applies each rollout's latest `retry` or `resume` to a device that has not had it yet."""
    for member in situation.members.values():
        rollout = situation.history.rollouts[member.rollout]
        if member.tick >= (latest := rollout.member_tick):
            continue
        if member.tick < rollout.retry_tick:
            anew = member.tick < rollout.begun_tick == rollout.retry_tick
            if anew or (member.state in (Step.FAILED, Step.SKIPPED) and not member.arrived):
                join_last_wave_if_skipped(member, rollout)
                set_step(member, Step.PENDING)
                member.arrived = member.ordered = False
        silent = member.state == Step.UPDATED and not situation.online
        member.excused = latest == rollout.resume_tick and (silent or member.state == Step.FAILED)
        member.new, member.tick = Stats(), latest


def derive(situation: Situation, desired: DesiredRelease | None, intent: Intent | None) -> None:
    """Sets the device's step in each rollout. Call it after the device has been given its order."""
    taken = False  # By a later rollout, which this one then gives way to.
    for rollout in situation.history.rollouts.values():
        chosen = desired is not None and desired.rollout is rollout
        if member := situation.members.get(rollout.id):
            if situation.is_undone(rollout):
                set_step(member, *_when_undone(situation, rollout, member, intent))
            elif member.arrived and _has_gone_back(situation, rollout, desired):
                member.arrived = False
                set_step(member, Step.SKIPPED, situation.why_held(rollout) or "")
            elif not member.arrived and not (chosen and desired and desired.installs):
                _set_unfinished(situation, rollout, member, desired, taken=taken)
                taken |= member.state in UNFINISHED and rollout.state in OPEN
            elif member.state == Step.WAITING and (refusal := _refusal(situation)):
                member.reason = refusal


def _has_gone_back(situation: Situation, rollout: Rollout, desired: DesiredRelease | None) -> bool:
    """Whether the device has left the release because its site was held."""
    has_left = bool(situation.why_held(rollout)) and situation.serving != rollout.version
    return has_left and _rank(situation, desired) < rollout.id


def _set_unfinished(
    situation: Situation,
    rollout: Rollout,
    member: Member,
    desired: DesiredRelease | None,
    *,
    taken: bool,
) -> None:
    if not situation.is_wanted_by(rollout):
        if member.state in UNFINISHED:
            why = "Its pin has ended." if rollout.is_pin else f"The rollout was {rollout.state}."
            set_step(member, Step.CANCELLED, why)
    elif situation.is_pinned and not rollout.is_pin:
        if member.state != Step.SUPERSEDED:
            set_step(member, Step.SKIPPED, _PINNED)
    elif _arrives_another_way(situation, rollout, desired):
        _set_as_brought(situation, rollout, member)
    elif _is_outranked(situation, rollout, desired) or (taken and gives_way(situation, rollout)):
        if member.state != Step.SKIPPED or not member.reason or situation.has_left(rollout):
            by_rollout = taken or (desired and desired.rollout and desired.rollout.id > rollout.id)
            set_step(member, Step.SUPERSEDED, TAKEN_BY_LATER if by_rollout else BYPASSED)
    elif situation.why_held(rollout) or (
        member.state not in UNFINISHED or situation.turn == rollout.id or _has_turn(rollout, member)
    ):
        _set_by_fitness(situation, rollout, member, desired)
    elif member.state in IN_FLIGHT:
        set_step(member, Step.PENDING)


def _arrives_another_way(
    situation: Situation, rollout: Rollout, desired: DesiredRelease | None
) -> bool:
    """Whether a bundle, or a way back from another release, gives it the rollout's own release."""
    if desired is None or desired.installs or desired.version != rollout.version:
        return False
    if desired.rollout:
        return desired.rollout is rollout and situation.serving == desired.version
    return _rank(situation, desired) >= rollout.id


def _set_as_brought(situation: Situation, rollout: Rollout, member: Member) -> None:
    join_last_wave_if_skipped(member, rollout)
    member.arrived = situation.serving == rollout.version
    if member.arrived:
        set_step(member, Step.UPDATED)
    else:
        set_step(member, Step.PROVING, "It is installing the release from a bundle.")


def _set_by_fitness(
    situation: Situation, rollout: Rollout, member: Member, desired: DesiredRelease | None
) -> None:
    if why := situation.why_held(rollout) or situation.why_unfit(rollout.version, rollout):
        set_step(member, Step.SKIPPED, why)
        return
    due = situation.is_due(rollout)
    join_last_wave_if_skipped(member, rollout)
    if desired and due:
        set_step(member, Step.WAITING, f"It first goes back to {desired.version}.")
    elif member.state != Step.PENDING:
        set_step(member, Step.PENDING)


def _has_turn(rollout: Rollout, member: Member) -> bool:
    moving = rollout.state in (State.RUNNING, State.COMPLETED) and member.wave <= rollout.wave
    return moving and (member.state in IN_FLIGHT or not rollout.plan.is_paced)


def _rank(situation: Situation, desired: DesiredRelease | None) -> int:
    """Returns the latest rollout that the desired release comes from, or overrides."""
    if desired and desired.rollout:
        return desired.rollout.id
    found = (
        it.after
        for it in situation.local_history.found
        if desired and it.version == desired.version
    )
    return max(found, default=0)


def _is_outranked(situation: Situation, rollout: Rollout, desired: DesiredRelease | None) -> bool:
    """Whether the desired release, or the device's failure of this one, overrides the rollout."""
    rollouts = situation.history.rollouts
    if not (desired and desired.rollout is rollout) and _rank(situation, desired) >= rollout.id:
        return True
    return situation.has_left(rollout) or any(
        it.rollout > rollout.id
        and has_refused(it)
        and rollouts[it.rollout].version == rollout.version
        and not situation.is_undone(rollouts[it.rollout])
        for it in situation.members.values()
    )


def _when_undone(
    situation: Situation, rollout: Rollout, member: Member, intent: Intent | None
) -> tuple[Step, str]:
    step, status = Step(member.state), situation.status
    refused = has_refused(member)
    heard = intent is None or (status is not None and status.attempt >= intent.order.attempt)
    if situation.serving == rollout.version:
        return _still_serving(situation, rollout, member, intent)
    if refused or (step == Step.SKIPPED and not member.ordered and not member.arrived):
        return step, member.reason
    if intent and intent.rollout == rollout.id and intent.order.rollback and not heard:
        return Step.ROLLING_BACK, _refusal(situation)
    if (
        step in (Step.ROLLED_BACK, Step.CANCELLED, Step.SUPERSEDED)
        and member.reason != BROUGHT_AGAIN
    ):
        return step, member.reason
    if not member.arrived:
        return Step.CANCELLED, "It never got the release."
    moved_on = any(
        it.arrived and situation.history.rollouts[it.rollout].version == situation.serving
        for it in situation.members.values()
        if it.rollout > rollout.id
    )
    return (
        (Step.SUPERSEDED, TAKEN_BY_LATER)
        if step == Step.UPDATED and moved_on
        else (Step.ROLLED_BACK, "")
    )


def _still_serving(
    situation: Situation, rollout: Rollout, member: Member, intent: Intent | None
) -> tuple[Step, str]:
    member.arrived, status = True, situation.status
    if not situation.is_taken_back(rollout.version):
        return Step.SUPERSEDED, BROUGHT_AGAIN
    if intent and intent.order.remove:
        return Step.ROLLING_BACK, "It removes the model, which it did not have before."
    ordered = intent.order.version if intent else None
    leaving = intent if ordered and not situation.is_taken_back(ordered) else None
    if leaving and not has_failed(situation, leaving):
        why = status.delay.message if status and status.delay else _refusal(situation)
        return Step.ROLLING_BACK, why
    if leaving and status and status.failure:
        why = status.failure.message
        return Step.FAILED, f"It keeps serving this one, as {leaving.order.version} failed. {why}"
    if (
        situation.is_pinned
        and rollout.version not in situation.history.withdrawn
        and not rollout.is_pin
    ):
        return Step.SKIPPED, "It is pinned, so it keeps serving this one."
    if not situation.is_allowed:
        return Step.FAILED, "It keeps serving this one, as the model's restriction allows no other."
    ours = status and status.wanted in (None, rollout.version)
    why = status.failure.message if ours and status and status.failure else ""
    return Step.FAILED, f"{why} {NOTHING_EARLIER}".strip()


def _refusal(situation: Situation) -> str:
    status = situation.device.status
    return status.refusal.message if status and status.refusal else ""
