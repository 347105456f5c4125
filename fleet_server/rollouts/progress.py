"""Moves rollouts on: gathers the evidence, asks the judge, and acts."""

from collections.abc import Sequence

from sqlmodel import col, or_, select

from fleet_server.alerts import raise_alert
from fleet_server.devices.inventory import is_online
from fleet_server.fleet import Work
from fleet_server.registry.releases import artifacts_of
from fleet_server.rollouts import members
from fleet_server.rollouts.judge import Action, Evidence, judge
from fleet_server.rollouts.members import members_of
from fleet_server.rollouts.states import UNFINISHED, State, Step
from fleet_server.store.tables import Device, Member, Rollout

Pairs = Sequence[tuple[Member, Device]]


def advance_all(work: Work) -> None:
    reverting = col(Rollout.reverting) & (col(Rollout.state) == State.ABORTED)
    query = select(Rollout).where(or_(Rollout.state == State.RUNNING, reverting))
    for rollout in work.db.exec(query).all():
        advance(work, rollout)


def advance(work: Work, rollout: Rollout) -> None:
    pairs = members_of(work, rollout)
    for member, device in pairs:
        if device.revoked and member.state in (*UNFINISHED, Step.ROLLING_BACK):
            members.settle(member, Step.SKIPPED, "It was revoked.")
    if rollout.reverting:
        _watch_return(work, rollout, pairs)
    while rollout.state == State.RUNNING and _judge_wave(work, rollout, pairs):
        pass_wave(rollout)
    reached = any(member.state in (Step.UPDATED, *UNFINISHED) for member, _ in pairs)
    if rollout.state == State.COMPLETED and not reached:
        rollout.state, rollout.reason = State.ABORTED, "No device was left for it to update."


def order_due(work: Work, rollout: Rollout, pairs: Pairs) -> None:
    due = [(m, d) for m, d in pairs if m.state == Step.PENDING and m.wave <= rollout.wave]
    artifacts = artifacts_of(work, rollout.model, rollout.version) if due else []
    for member, device in due:
        members.order_install(work, rollout, member, device, artifacts)


def pass_wave(rollout: Rollout) -> None:
    rollout.soaking_since, rollout.reason = None, ""
    if rollout.wave + 1 < rollout.waves:
        rollout.wave += 1
    else:
        rollout.state = State.COMPLETED


def call_off_unfinished(work: Work, rollout: Rollout, step: Step) -> None:
    for member, device in members_of(work, rollout):
        if member.state in UNFINISHED:
            members.call_off(
                work, rollout, member, device, step, f"The rollout was {rollout.state}."
            )


def _judge_wave(work: Work, rollout: Rollout, pairs: Pairs) -> bool:
    """True if the wave has passed."""
    order_due(work, rollout, pairs)
    seen = [
        Evidence(d.name, m.wave, m.target, m.state, m.reason, is_online(d, work.now), m.samples)
        for m, d in pairs
        if m.wave <= rollout.wave
    ]
    since = rollout.soaking_since or work.now
    decision = judge(
        rollout.plan,
        seen,
        last=rollout.wave + 1 == rollout.waves,
        soaked=work.now - since,
        failures_accepted=rollout.failures_accepted,
    )
    rollout.reason = decision.reason
    if decision.action is Action.SOAK:
        rollout.soaking_since = since
    elif decision.action is Action.HALT:
        rollout.state = State.HALTED
        call_off_unfinished(work, rollout, Step.PENDING)
        subject = f"Rollout {rollout.id} of {rollout.model}:{rollout.version}"
        raise_alert(work, "halted", f"{subject} halted. {decision.reason}")
    return decision.action is Action.PASS


def _watch_return(work: Work, rollout: Rollout, pairs: Pairs) -> None:
    """Devices that are offline go back when they return, and do not hold up the verdict."""
    left = [d for m, d in pairs if m.state == Step.ROLLING_BACK and is_online(d, work.now)]
    if left:
        rollout.reason = f"Rolling back: {len(left)} to go."
    else:
        rollout.state, rollout.reason = State.ROLLED_BACK, ""
