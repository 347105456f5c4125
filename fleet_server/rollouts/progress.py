"""Moves rollouts on: gives the orders that are due, asks the judge, and acts on the ruling."""

from collections.abc import Sequence

from sqlmodel import col, or_, select

from fleet_server.devices.inventory import is_online
from fleet_server.devices.placement import Placer
from fleet_server.fleet import Work
from fleet_server.governance import audit
from fleet_server.monitoring.alerts import raise_alert
from fleet_server.rollouts import evidence, members, windows
from fleet_server.rollouts.judge import Action, Ruling, judge
from fleet_server.rollouts.members import members_of
from fleet_server.rollouts.plan import Finding
from fleet_server.rollouts.states import UNFINISHED, State, Step
from fleet_server.store.history import Decision
from fleet_server.store.tables import Device, Member, Rollout

Pairs = Sequence[tuple[Member, Device]]


def advance_all(work: Work) -> None:
    reverting = col(Rollout.reverting) & (col(Rollout.state) != State.ROLLED_BACK)
    latecomers = select(Member.rollout).where(Member.state == Step.PENDING)
    followed = (col(Rollout.state) == State.COMPLETED) & col(Rollout.id).in_(latecomers)
    query = select(Rollout).where(or_(Rollout.state == State.RUNNING, reverting, followed))
    for rollout in work.db.exec(query).all():
        advance(work, rollout)


def advance(work: Work, rollout: Rollout) -> None:
    pairs = members_of(work, rollout)
    for member, device in pairs:
        if device.revoked and member.state in (*UNFINISHED, Step.ROLLING_BACK):
            members.settle(member, Step.SKIPPED, "It was revoked.")
    if rollout.state == State.COMPLETED:
        order_due(work, rollout, pairs)
    while rollout.state == State.RUNNING and _judge_wave(work, rollout, pairs):
        if rollout.plan.approve and rollout.wave + 1 < rollout.waves:
            rollout.state, rollout.awaits_approval = State.PAUSED, True
            rollout.reason += " The next waits until an operator promotes the rollout."
        else:
            pass_wave(work, rollout, pairs)
    if rollout.reverting:
        _watch_return(work, rollout, pairs)


def order_due(work: Work, rollout: Rollout, pairs: Pairs) -> None:
    """Under a window or a limit, only devices that are online are ordered: others would be late."""
    plan, placer = rollout.plan, None
    paced = bool(plan.windows or plan.max_downloads)
    for member, device in pairs:
        if paced and member.state == Step.WAITING and not is_online(device, work.now):
            members.call_off(work, rollout, member, device, Step.PENDING, "")
    busy = sum(
        m.state in (Step.WAITING, Step.DOWNLOADING) and is_online(d, work.now) for m, d in pairs
    )
    for member, device in pairs:
        if member.state != Step.PENDING or member.wave > rollout.wave:
            continue
        zone = device.labels.get(windows.TIMEZONE_LABEL, plan.timezone)
        if closed := windows.why_closed(plan.windows, zone, work.now):
            member.reason = closed
        elif plan.max_downloads and busy >= plan.max_downloads:
            member.reason = f"It waits its turn: {plan.max_downloads} may download at once."
        elif not paced or is_online(device, work.now):
            placer = placer or Placer(work, rollout.model, rollout.version, plan.limits)
            members.order_install(work, rollout, member, device, placer)
            busy += member.state == Step.WAITING


def pass_wave(work: Work, rollout: Rollout, pairs: Pairs) -> None:
    rollout.soaking_since, rollout.reason, rollout.awaits_approval = None, "", False
    if rollout.wave + 1 < rollout.waves:
        rollout.wave, rollout.wave_began = rollout.wave + 1, work.now
    elif any(member.state in (Step.UPDATED, *UNFINISHED) for member, _ in pairs):
        rollout.state = State.COMPLETED
    else:
        rollout.state, rollout.reason = State.ABORTED, "No device was left for it to update."


def call_off_unfinished(work: Work, rollout: Rollout, step: Step) -> None:
    for member, device in members_of(work, rollout):
        if member.state in UNFINISHED:
            members.call_off(
                work, rollout, member, device, step, f"The rollout was {rollout.state}."
            )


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


def _judge_wave(work: Work, rollout: Rollout, pairs: Pairs) -> bool:
    """True if the wave has passed."""
    order_due(work, rollout, pairs)
    seen = [evidence.observe(work, rollout, m, d) for m, d in pairs if m.target and not d.revoked]
    since, last = rollout.soaking_since or work.now, rollout.wave + 1 == rollout.waves
    ruling = judge(rollout.plan, seen, rollout.wave, last=last, soaked=work.now - since)
    _record(work, rollout, ruling)
    for member, device in pairs:
        if device.name in ruling.recruits:
            member.wave, rollout.soaking_since = rollout.wave, None
    if ruling.action is Action.SOAK:
        rollout.soaking_since = since
    elif ruling.action is Action.HALT:
        _halt(work, rollout, pairs)
    return ruling.action is Action.PASS


def _record(work: Work, rollout: Rollout, ruling: Ruling) -> None:
    """The latest numbers stand on the rollout. The log gets each change of mind."""
    doubts = sorted(f"{it.gate} {it.target}" for it in ruling.findings if it.outcome != "pass")
    gist = " ".join([str(rollout.wave), ruling.action.value, *doubts, *ruling.recruits])
    if gist != rollout.gist or ruling.action in (Action.PASS, Action.HALT):
        decide(work, rollout, ruling.action.value, ruling.sentence, ruling.findings)
    rollout.gist, rollout.reason, rollout.findings = gist, ruling.sentence, ruling.findings


def _halt(work: Work, rollout: Rollout, pairs: Pairs) -> None:
    rollout.state = State.HALTED
    subject = f"Rollout {rollout.id} of {rollout.model}:{rollout.version}"
    raise_alert(work, "halted", f"{subject} halted. {rollout.reason}", rollout=rollout.id)
    audit.record(work, audit.SERVER, "halt_rollout", f"{subject}: {rollout.reason}")
    if rollout.plan.roll_back:
        rollout.reverting = True
        members.order_returns(work, rollout, pairs)
    else:
        call_off_unfinished(work, rollout, Step.PENDING)


def _watch_return(work: Work, rollout: Rollout, pairs: Pairs) -> None:
    """Devices that are offline go back when they return, and do not hold up the verdict."""
    going = any(m.state == Step.ROLLING_BACK and is_online(d, work.now) for m, d in pairs)
    if not going and rollout.state != State.ROLLED_BACK:
        rollout.state = State.ROLLED_BACK
        decide(
            work, rollout, "rolled-back", "Every device that is online and can go back has done so."
        )
