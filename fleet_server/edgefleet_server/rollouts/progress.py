"""Acts on judgements: passes waves, halts, and says when a rollback is done."""

from collections.abc import Sequence

from msgspec.structs import replace
from sqlmodel import col, select

from edgefleet_server.alerting.alerts import raise_alert, resolve_for_rollout
from edgefleet_server.devices import assignments, inventory
from edgefleet_server.domain.plan import Finding
from edgefleet_server.domain.states import BYPASSED, UNFINISHED, State, Step
from edgefleet_server.fleet import Work
from edgefleet_server.governance import audit
from edgefleet_server.rollouts import (
    door_evidence,
    evidence,
    members,
    ordering,
    site_evidence,
    sweeps,
)
from edgefleet_server.rollouts.history import next_tick, situation_of
from edgefleet_server.rollouts.judge import Action, Judgement, judge
from edgefleet_server.rollouts.members import at
from edgefleet_server.rollouts.reconciler import reconcile
from edgefleet_server.store.tables.alerts import Alert
from edgefleet_server.store.tables.devices import Device, Group
from edgefleet_server.store.tables.rollouts import Decision, Member, Rollout, Sweep

STALLED, STALLED_SECONDS = "stalled", 86_400


def evaluate(work: Work, rollout: Rollout) -> Judgement | None:
    """Judges a rollout, and writes nothing. None until a retry or resume reaches every member."""
    tick = rollout.member_tick
    sweeping = rollout.model in sweeps.under_way(work)
    if tick and sweeping and members.has_any(work, rollout, Member.tick < tick):
        return None
    since, last = rollout.soaking_since or work.now, rollout.wave + 1 == rollout.waves
    seen, release = evidence.observe(work, rollout), evidence.release_facts(work, rollout)
    soaked, doors = work.time.age(since), door_evidence.observe(work, rollout)
    return judge(
        rollout.plan,
        seen,
        rollout.wave,
        last=last,
        soaked=soaked,
        release=release,
        doors=doors,
        tests=site_evidence.observe(work, rollout),
    )


def act_on(work: Work, rollout: Rollout, judgement: Judgement) -> None:
    if judgement.action is not Action.HALT and _is_unused(work, rollout):
        _end_unused(work, rollout)
        return
    _record(work, rollout, judgement)
    _hold(work, rollout, judgement)
    _move_devices(work, rollout, judgement)
    if judgement.action in (Action.WAIT, Action.SOAK):
        _alert_if_stalled(work, rollout)
    if judgement.action is Action.SOAK:
        rollout.soaking_since = rollout.soaking_since or work.now
    elif judgement.action is Action.HALT:
        _halt(work, rollout)
    elif (
        judgement.action is Action.PASS
        and rollout.plan.approve
        and rollout.wave + 1 < rollout.waves
    ):
        rollout.state, rollout.awaits_approval = State.PAUSED, True
        rollout.reason += " The next waits until an operator promotes the rollout."
        resolve_for_rollout(work, STALLED, rollout.id)
    elif judgement.action is Action.PASS:
        pass_wave(work, rollout)


def pass_wave(work: Work, rollout: Rollout) -> None:
    rollout.soaking_since, rollout.reason, rollout.awaits_approval = None, "", False
    resolve_for_rollout(work, STALLED, rollout.id)
    if rollout.wave + 1 < rollout.waves:
        rollout.wave, rollout.wave_began = rollout.wave + 1, work.now
    elif members.has_any(work, rollout, at(Step.UPDATED, *UNFINISHED)) and not _is_unused(
        work, rollout
    ):
        rollout.state = State.COMPLETED
    else:
        _end_unused(work, rollout)
    if not rollout.is_pin:
        sweeps.begin(work, rollout.model)


def take_back(work: Work, rollout: Rollout) -> None:
    rollout.rollback_tick, rollout.reverting = next_tick(work, rollout.model), True
    rollout.rollback_group = _group_now(work, rollout)
    stop_waiting(work, rollout)
    sweeps.begin(work, rollout.model, urgent=True)
    if is_back(work, rollout):
        end_rollback(work, rollout)


def stop_waiting(work: Work, rollout: Rollout, why: str = "The rollout ended first.") -> None:
    """Marks the gates that still lack evidence as not judged, since they will never get it."""
    rollout.findings = tuple(
        replace(it, outcome="not judged", sentence=why) if it.outcome == "wait" else it
        for it in rollout.findings
    )
    resolve_for_rollout(work, STALLED, rollout.id)


def is_back(work: Work, rollout: Rollout) -> bool:
    """Whether a rollback is done. Offline devices go back on their return, and do not count."""
    sweep = work.db.exec(select(Sweep.model).filter_by(model=rollout.model, urgent=True)).first()
    online = Device.online_until > work.now
    return not sweep and not members.count(work, rollout, at(Step.ROLLING_BACK), online)


def end_rollback(work: Work, rollout: Rollout) -> None:
    rollout.state = State.ROLLED_BACK
    decide(work, rollout, "rolled-back", "Every device that is online and can go back has done so.")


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


def _group_now(work: Work, rollout: Rollout) -> dict[str, str] | None:
    """Returns the selector of the rollout's group, unless that group was deleted.

    A group that was deleted may since have been made anew, for other devices.
    """
    group = (
        work.db.get(Group, rollout.plan.group) if rollout.plan.group and rollout.followed else None
    )
    return group.select if group else rollout.rollback_group


def _is_unused(work: Work, rollout: Rollout) -> bool:
    """Whether no device is left for the rollout's remaining waves.

    Its empty waves would pass, and a device that came back to it would then meet no gate.
    """
    tried = at(Step.UPDATED, Step.FAILED, *UNFINISHED)
    ahead = Member.wave >= rollout.wave
    if members.has_any(work, rollout, tried, ahead):
        return False
    taken = members.has_any(work, rollout, at(Step.SUPERSEDED), Member.reason != BYPASSED, ahead)
    return taken or not members.has_any(work, rollout, tried)


def _end_unused(work: Work, rollout: Rollout) -> None:
    rollout.state, rollout.reason = State.ABORTED, "No device was left for it to update."
    stop_waiting(work, rollout)


def _hold(work: Work, rollout: Rollout, judgement: Judgement) -> None:
    if not judgement.holds:
        return
    rollout.held = {**rollout.held, **judgement.holds}
    if judgement.action is not Action.HALT:  # Which raises an alert, and begins a sweep.
        subject = f"Rollout {rollout.id} of {rollout.model}:{rollout.version}"
        raise_alert(work, "held", f"{subject}: {judgement.sentence}", rollout=rollout.id)
        sweeps.begin(work, rollout.model, urgent=True)


def _move_devices(work: Work, rollout: Rollout, judgement: Judgement) -> None:
    for device in _named(work, judgement.brought_forward):
        if member := situation_of(work, device, rollout.model).members.get(rollout.id):
            member.wave, rollout.soaking_since = rollout.wave, None
            reconcile(work, device, rollout.model)
    for device in _named(work, judgement.idle[: sweeps.MAX_DEVICES]):
        if (
            intent := assignments.intent_of(work, device, rollout.model)
        ) and intent.rollout == rollout.id:
            ordering.end_shadowing(work, situation_of(work, device, rollout.model), intent)


def _named(work: Work, names: Sequence[str]) -> list[Device]:
    query = select(Device.id).where(col(Device.name).in_(names), col(Device.revoked).is_(None))
    return list(inventory.load(work, work.db.exec(query).all())) if names else []


def _alert_if_stalled(work: Work, rollout: Rollout) -> None:
    """Raises an alert, once for a wave, if it has waited for a day without a pause."""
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


def _record(work: Work, rollout: Rollout, judgement: Judgement) -> None:
    """Stores the latest findings on the rollout, and logs a decision if that has changed."""
    doubts = sorted(
        f"{it.gate} {it.target}" for it in judgement.findings if it.outcome in ("wait", "fail")
    )
    gist = " ".join(
        [str(rollout.wave), judgement.action.value, *doubts, *judgement.brought_forward]
    )
    gist += "".join(f" held {site}" for site in list(judgement.holds)[:1])
    if gist != rollout.gist or judgement.action in (Action.PASS, Action.HALT):
        decide(work, rollout, judgement.action.value, judgement.sentence, judgement.findings)
    rollout.gist, rollout.reason, rollout.findings = gist, judgement.sentence, judgement.findings


def _halt(work: Work, rollout: Rollout) -> None:
    rollout.state = State.HALTED
    subject = f"Rollout {rollout.id} of {rollout.model}:{rollout.version}"
    raise_alert(work, "halted", f"{subject} halted. {rollout.reason}", rollout=rollout.id)
    audit.record(work, audit.SERVER, "halt_rollout", f"{subject}: {rollout.reason}")
    if rollout.plan.roll_back:
        take_back(work, rollout)
    else:
        resolve_for_rollout(work, STALLED, rollout.id)
        sweeps.begin(work, rollout.model, urgent=True)
