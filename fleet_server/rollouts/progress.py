"""Moves rollouts on: gives the orders that are due, asks the judge, and acts on the ruling."""

from collections.abc import Sequence

from sqlmodel import col, or_, select

from fleet_server.fleet import Work
from fleet_server.governance import audit
from fleet_server.monitoring.alerts import raise_alert, resolve_for_rollout
from fleet_server.rollouts import evidence, members
from fleet_server.rollouts.judge import Action, Ruling, judge
from fleet_server.rollouts.members import at, members_of
from fleet_server.rollouts.pacing import order_due
from fleet_server.rollouts.plan import Finding
from fleet_server.rollouts.states import IN_FLIGHT, UNFINISHED, State, Step
from fleet_server.store.tables.alerts import Alert
from fleet_server.store.tables.devices import Device
from fleet_server.store.tables.rollouts import Decision, Member, Rollout

STALLED, STALLED_SECONDS = "stalled", 86_400


def moving(work: Work) -> Sequence[Rollout]:
    reverting = col(Rollout.reverting) & (col(Rollout.state) != State.ROLLED_BACK)
    latecomers = select(Member.rollout).where(Member.state == Step.PENDING)
    followed = (col(Rollout.state) == State.COMPLETED) & col(Rollout.id).in_(latecomers)
    query = select(Rollout).where(or_(Rollout.state == State.RUNNING, reverting, followed))
    return work.db.exec(query).all()


def advance(work: Work, rollout: Rollout) -> None:
    revoked = col(Device.revoked).is_not(None)
    for member, _ in members_of(work, rollout, revoked, at(*UNFINISHED, Step.ROLLING_BACK)):
        members.settle(member, Step.SKIPPED, "It was revoked.")
    if rollout.state == State.COMPLETED:
        order_due(work, rollout)
    while rollout.state == State.RUNNING and _judge_wave(work, rollout):
        if rollout.plan.approve and rollout.wave + 1 < rollout.waves:
            rollout.state, rollout.awaits_approval = State.PAUSED, True
            rollout.reason += " The next waits until an operator promotes the rollout."
        else:
            pass_wave(work, rollout)
    if rollout.state != State.RUNNING:
        resolve_for_rollout(work, STALLED, rollout.id)
    if rollout.reverting:
        _watch_return(work, rollout)


def pass_wave(work: Work, rollout: Rollout) -> None:
    rollout.soaking_since, rollout.reason, rollout.awaits_approval = None, "", False
    for member, device in members_of(work, rollout, at(*IN_FLIGHT)):
        members.end_shadowing(work, rollout, member, device)
    resolve_for_rollout(work, STALLED, rollout.id)
    if rollout.wave + 1 < rollout.waves:
        rollout.wave, rollout.wave_began = rollout.wave + 1, work.now
    elif members.count(work, rollout, at(Step.UPDATED, *UNFINISHED)):
        rollout.state = State.COMPLETED
    else:
        rollout.state, rollout.reason = State.ABORTED, "No device was left for it to update."


def call_off_unfinished(work: Work, rollout: Rollout, step: Step) -> None:
    for member, device in members_of(work, rollout, at(*UNFINISHED)):
        members.call_off(work, rollout, member, device, step, f"The rollout was {rollout.state}.")


def decide(
    work: Work, rollout: Rollout, action: str, sentence: str, findings: Sequence[Finding] = ()
) -> None:
    work.db.add(
        Decision(
            rollout=rollout.id,
            at=work.now,
            wave=rollout.wave,
            action=action,
            sentence=sentence,
            findings=tuple(findings),
        )
    )
    facts = {"rollout": rollout.id, "wave": rollout.wave + 1, "action": action, "reason": sentence}
    work.tracer.start_span(
        "rollout decision", attributes={f"edgefleet.{k}": str(v) for k, v in facts.items()}
    ).end()


def _judge_wave(work: Work, rollout: Rollout) -> bool:
    """True if the wave has passed."""
    order_due(work, rollout)
    seen = evidence.observe(work, rollout)
    since, last = rollout.soaking_since or work.now, rollout.wave + 1 == rollout.waves
    release = evidence.known_of(work, rollout)
    ruling = judge(
        rollout.plan, seen, rollout.wave, last=last, soaked=work.now - since, release=release
    )
    _record(work, rollout, ruling)
    for name in ruling.recruits:
        for member, _ in members_of(work, rollout, Device.name == name, at(Step.PENDING)):
            member.wave, rollout.soaking_since = rollout.wave, None
    for name in ruling.idle:
        for member, device in members_of(work, rollout, Device.name == name, at(Step.SHADOWING)):
            members.end_shadowing(work, rollout, member, device)
    if ruling.action in (Action.WAIT, Action.SOAK):
        _alert_if_stalled(work, rollout)
    if ruling.action is Action.SOAK:
        rollout.soaking_since = since
    elif ruling.action is Action.HALT:
        _halt(work, rollout)
    return ruling.action is Action.PASS


def _alert_if_stalled(work: Work, rollout: Rollout) -> None:
    """Once for a wave. The time for which an operator had paused it does not count."""
    due = work.now - rollout.plan.soak_seconds - STALLED_SECONDS
    if rollout.wave_began > due:
        return
    raised = select(Alert.id).filter_by(rollout=rollout.id, code=STALLED)
    resumed = select(Decision.id).filter_by(rollout=rollout.id, action="resume")
    reasons = (raised.where(Alert.raised >= rollout.wave_began), resumed.where(Decision.at > due))
    if not any(work.db.exec(query).first() for query in reasons):
        subject = (
            f"Wave {rollout.wave + 1} of rollout {rollout.id}, of {rollout.model}:{rollout.version}"
        )
        message = f"{subject}, has waited for a day. {rollout.reason}"
        raise_alert(work, STALLED, message, rollout=rollout.id)


def _record(work: Work, rollout: Rollout, ruling: Ruling) -> None:
    """The latest numbers stand on the rollout. The log gets each change of mind."""
    doubts = sorted(
        f"{it.gate} {it.target}" for it in ruling.findings if it.outcome in ("wait", "fail")
    )
    gist = " ".join([str(rollout.wave), ruling.action.value, *doubts, *ruling.recruits])
    if gist != rollout.gist or ruling.action in (Action.PASS, Action.HALT):
        decide(work, rollout, ruling.action.value, ruling.sentence, ruling.findings)
    rollout.gist, rollout.reason, rollout.findings = gist, ruling.sentence, ruling.findings


def _halt(work: Work, rollout: Rollout) -> None:
    rollout.state = State.HALTED
    subject = f"Rollout {rollout.id} of {rollout.model}:{rollout.version}"
    raise_alert(work, "halted", f"{subject} halted. {rollout.reason}", rollout=rollout.id)
    audit.record(work, audit.SERVER, "halt_rollout", f"{subject}: {rollout.reason}")
    if rollout.plan.roll_back:
        rollout.reverting = True
        members.order_returns(work, rollout)
    else:
        call_off_unfinished(work, rollout, Step.PENDING)


def _watch_return(work: Work, rollout: Rollout) -> None:
    """Devices that are offline go back when they return, and do not hold up the verdict."""
    going = members.count(work, rollout, at(Step.ROLLING_BACK), Device.online_until > work.now)
    if not going and rollout.state != State.ROLLED_BACK:
        rollout.state = State.ROLLED_BACK
        decide(
            work, rollout, "rolled-back", "Every device that is online and can go back has done so."
        )
