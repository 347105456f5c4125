"""Brings one device in line with the rule: takes in its status, orders, and derives its steps."""

from collections.abc import Container

from msgspec.structs import replace

from edgefleet_ota.assignment import Order
from edgefleet_server.alerting import alerts
from edgefleet_server.devices import assignments, version_index
from edgefleet_server.domain.states import UNFINISHED, Step
from edgefleet_server.fleet import Work
from edgefleet_server.rollouts import (
    member_steps,
    ordering,
    removals,
    restoring,
    speed,
    status_changes,
)
from edgefleet_server.rollouts.history import history_of, rolled_out_models, situation_of
from edgefleet_server.rollouts.members import set_step
from edgefleet_server.rollouts.rule import DesiredRelease, should_run
from edgefleet_server.rollouts.situation import Situation
from edgefleet_server.store.tables.devices import Device, Intent, LocalHistory
from edgefleet_server.store.tables.rollouts import Member

STRANDED = "stranded"


def reconcile_all(work: Work, device: Device) -> None:
    """Reconciles every model on a device, after a change to the device itself."""
    reported = device.status.models if device.status else ()
    for model in sorted({*rolled_out_models(work), *reported, *device.courses}):
        reconcile(work, device, model)


def reconcile(work: Work, device: Device, model: str, turn: int | None = None) -> None:
    """Reconciles one model on one device. `turn` names a paced rollout that lets it go ahead."""
    restoring.note_lost_removal(work, device, model)
    situation = situation_of(work, device, model, turn)
    if device.revoked or device.retiring:
        _skip(work, situation, f"It was {'revoked' if device.revoked else 'retired'}.")
        return
    if situation.history.removals or situation.local_history.removed_after:
        _skip(work, situation, "The model was removed from it.", situation.history.rollouts)
    removals.note(work, situation)
    _take_in(work, situation)
    desired = should_run(situation)
    if is_removed := removals.stands(work, situation, desired):
        desired = None
    for rollout in member_steps.to_join(situation, desired):
        work.rows.add(member := member_steps.new_member(rollout, device.id))
        situation.members[rollout.id] = member
    if is_removed:
        removals.order(work, situation)
    else:
        removals.call_off(work, situation)
        ordering.order_if_needed(work, situation, desired)
        speed.follow(work, situation, desired)
    intent = assignments.intent_of(work, device, model)
    member_steps.derive(situation, desired, intent)
    _tell_what_is_taken_back(work, situation, intent)
    if not is_removed:
        _watch(work, situation, desired)
    status = situation.status
    order = intent.order if intent else Order(0, status.wanted if status else None)
    version_index.note(
        work, device, model, Order(0) if situation.is_taken_back(order.version) else order
    )
    if situation.local_history != device.courses.get(model, LocalHistory()):
        device.courses = device.courses | {model: situation.local_history}


def _take_in(work: Work, situation: Situation) -> None:
    member_steps.apply_verbs(situation)
    if status := situation.status:
        intent = assignments.intent_of(work, situation.device, situation.history.model)
        status_changes.take_in(situation, intent, status)
        if intent and status_changes.is_overtaken(situation, intent, status):
            work.rows.delete(intent)


def _skip(work: Work, situation: Situation, reason: str, but: Container[int] = ()) -> None:
    """Takes a device out of the model's rollouts that still wait for it, `but` for those."""
    history = history_of(work, situation.history.model)  # With those from before a removal.
    for member in work.rows.of(Member, situation.device.id):
        if member.rollout in but or (rollout := history.rollouts.get(member.rollout)) is None:
            continue
        if member.state in (*UNFINISHED, Step.ROLLING_BACK) or (
            member.state == Step.UPDATED and situation.is_undone(rollout)
        ):
            set_step(member, Step.SKIPPED, reason)
        member.tick = rollout.member_tick


def _tell_what_is_taken_back(work: Work, situation: Situation, intent: Intent | None) -> None:
    """Tells a device what was taken back, so that it never returns there by itself or by bundle."""
    local_history, withdrawn = situation.local_history, situation.history.withdrawn
    if not (situation.status or intent):
        return
    versions = {*local_history.taken_back, *situation.held} - withdrawn
    taken_back = tuple(sorted(filter(situation.is_taken_back, versions)))
    if (taken_back, len(withdrawn)) != (local_history.taken_back, local_history.withdrawals):
        situation.local_history = replace(
            local_history, taken_back=taken_back, withdrawals=len(withdrawn)
        )
        assignments.advance(work, situation.device)


def _watch(work: Work, situation: Situation, desired: DesiredRelease | None) -> None:
    device, model, serving = situation.device, situation.history.model, situation.serving
    if device.courses.get(model, LocalHistory()).served not in (
        None,
        situation.local_history.served,
    ):
        alerts.resolve(work, "cannot_roll_back", device, subject=model)  # It had said so itself.
    if desired is None and situation.is_taken_back(serving):
        why = "It is pinned" if situation.is_pinned else "It has no other release to go to"
        message = f"It still serves {model}:{serving}, which was taken back. {why}."
        alerts.raise_alert(work, STRANDED, message, device, subject=model, lasting=True)
    elif situation.history.withdrawn or situation.history.rollbacks:
        alerts.resolve(work, STRANDED, device, subject=model)
