"""Turns a device's latest status into facts: what arrived, what failed, and what came unordered.

Taking in the same status twice changes nothing.
"""

from msgspec.structs import replace

from edgefleet_ota.messages import Installed, ModelStatus
from edgefleet_server.domain.plan import Compared
from edgefleet_server.domain.states import IN_FLIGHT, Step
from edgefleet_server.rollouts import outside_releases
from edgefleet_server.rollouts.members import note_before, set_step
from edgefleet_server.rollouts.situation import Situation
from edgefleet_server.store.tables.devices import Intent
from edgefleet_server.store.tables.rollouts import Member

_STEPS = {"fetching": Step.DOWNLOADING, "proving": Step.PROVING, "shadowing": Step.SHADOWING}


def is_overtaken(situation: Situation, intent: Intent, status: ModelStatus) -> bool:
    """Whether a later order, which reached the device in a bundle, has replaced this one."""
    return intent.order.attempt < status.attempt <= situation.device.issued


def installing_member(situation: Situation, intent: Intent | None) -> Member | None:
    """Returns the member whose install this order is."""
    member = situation.members.get(intent.rollout or 0) if intent else None
    if intent is None or member is None or intent.order.rollback:
        return None
    ours = situation.history.rollouts[member.rollout].version == intent.order.version
    return member if ours else None


def take_in(situation: Situation, intent: Intent | None, status: ModelStatus) -> None:
    if intent and status.attempt == intent.order.attempt:
        _follow(situation, intent, status)
    overtaken = intent if intent and is_overtaken(situation, intent, status) else None
    outside_releases.note_lost_order(situation, status)
    if overtaken or not intent:
        outside_releases.note_bundle(situation, status, overtaken)
    # A release that is among the fallbacks only covers for one that is being repaired.
    serving, left = status.serving, situation.local_history.served
    if serving and serving.version != left and serving.version not in status.held:
        _note_change(situation, intent, status, serving)
        situation.local_history = replace(situation.local_history, served=serving.version)
    outside_releases.forget_outdated(situation, status, None if overtaken else intent)


def _follow(situation: Situation, intent: Intent, status: ModelStatus) -> None:
    order, local_history = intent.order, situation.local_history
    if member := situation.members.get(intent.rollout or 0):
        member.bytes_now = status.bytes_received
    if member := installing_member(situation, intent):
        rollout = situation.history.rollouts[member.rollout]
        left_it = situation.is_undone(rollout) and member.arrived
        if not left_it and member.state in (*IN_FLIGHT, Step.UPDATED, Step.FAILED):
            _follow_install(member, rollout.version, status)
    elif order.version and status.failure and local_history.refused_attempt != order.attempt:
        refused = outside_releases.with_entry(
            local_history.refused, order.version, situation.history.tick
        )
        situation.local_history = replace(
            local_history, refused=refused, refused_attempt=order.attempt
        )


def _follow_install(member: Member, version: str, status: ModelStatus) -> None:
    if status.agreement:
        member.compared = Compared.of(status.agreement, status.failure)
    if status.failure:
        set_step(member, Step.FAILED, status.failure.message)
        member.arrived = False
    elif status.serving and status.serving.version == version:
        _arrive(member, status, status.serving)
    elif status.phase in _STEPS:
        set_step(member, _STEPS[status.phase], _progress(status))
        if not member.arrived:
            note_before(member, status.serving, version)


def _note_change(
    situation: Situation, intent: Intent | None, status: ModelStatus, now: Installed
) -> None:
    rollouts, left = situation.history.rollouts, situation.local_history.served
    in_force = intent if intent and not is_overtaken(situation, intent, status) else None
    ordered = status.wanted == now.version or not (status.wanted or status.failure)
    if in_force and in_force.order.version == now.version:
        return
    if ordered and in_force and (member := _cancelled_member(situation, now.version)):
        _arrive(member, status, now)  # It switched before it heard.
        return
    if not ordered and left:
        if situation.is_taken_back(left):
            return  # It only fell back, so the server may order something else.
        if left not in status.held:
            _note_own_rollback(situation, left, status)
    reached = sorted(it.rollout for it in situation.members.values() if it.arrived)
    last = rollouts[reached[-1]] if reached else None
    if left is None and last and last.version == now.version and not last.reverting:
        return
    if not (
        situation.local_history.found and situation.local_history.found[0].version == now.version
    ):
        outside_releases.note(situation, now.version, None if in_force else intent)


def _cancelled_member(situation: Situation, version: str) -> Member | None:
    for rollout in situation.history.rollouts.values():
        member = situation.members.get(rollout.id)
        if member and member.ordered and rollout.version == version:
            return member
    return None


def _note_own_rollback(situation: Situation, left: str, status: ModelStatus) -> None:
    ours = status.failure and status.wanted in (None, left)
    reason = status.failure.message if ours and status.failure else "It went back by itself."
    outside_releases.note_leaving(situation, left)
    for member in situation.members.values():
        if member.arrived and situation.history.rollouts[member.rollout].version == left:
            set_step(member, Step.FAILED, reason)
            member.arrived = False


def _arrive(member: Member, status: ModelStatus, serving: Installed) -> None:
    member.target, member.arrived = serving.target, True
    set_step(member, Step.UPDATED, status.fallback or "")


def _progress(status: ModelStatus) -> str:
    if status.phase == "shadowing" and (seen := status.agreement):
        return f"It has compared {seen.compared} of {seen.needed} live inputs."
    return status.delay.message if status.delay else ""
