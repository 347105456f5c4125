"""What an operator can do with a rollout."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace
from sqlmodel import col, select

from fleet_server.devices import assignments, standing
from fleet_server.devices.inventory import is_online
from fleet_server.devices.placement import Placer
from fleet_server.errors import ConflictError, UnknownError
from fleet_server.fleet import Work
from fleet_server.monitoring.alerts import resolve_for_rollout
from fleet_server.monitoring.stats import Stats
from fleet_server.registry.releases import check_installable
from fleet_server.rollouts import audience, members, pacing, progress, replacing, waves, windows
from fleet_server.rollouts.members import members_of
from fleet_server.rollouts.plan import Plan
from fleet_server.rollouts.states import OPEN, State, Step
from fleet_server.store.columns import LAST_ID
from fleet_server.store.tables.devices import Device
from fleet_server.store.tables.registry import Release
from fleet_server.store.tables.rollouts import Member, Rollout


def check_plan(plan: Plan) -> None:
    waves.wave_ends(plan.waves, 0)
    windows.zone(plan.timezone)
    for window in plan.windows:
        windows.parse_window(window)


def start(work: Work, model: str, version: str, plan: Plan) -> Rollout:
    check_plan(plan)
    check_installable(work, model, version)
    devices, placer = audience.selected(work, plan), Placer(work, model, version, plan.limits)
    placed = {device.id: placer.place(device) for device in devices}
    if not (wave_of := audience.divide(work, f"{model}:{version}", plan, devices, placed)):
        why = f"For {devices[0].name}: {placed[devices[0].id].why_not}"
        raise ConflictError(f"No selected device can take {model}:{version}. {why}")
    takers = [device for device in devices if device.id in wave_of]
    found = replacing.compare_with_replaced(work, model, version, takers)
    replacing.require_sound(model, found, plan)
    rollout = Rollout(
        model=model,
        version=version,
        plan=plan,
        comparisons=found,
        state=State.RUNNING,
        waves=max(wave_of.values()) + 1,
        created=work.now,
        wave_began=work.now,
    )
    work.db.add(rollout)
    work.remembered.clear()
    work.db.flush()
    audience.supersede(work, model, wave_of, rollout.id)
    work.rows.expect(it.id for it in devices)
    for it in devices:
        member = audience.new_member(rollout, it, wave_of.get(it.id, 0), placed[it.id])
        # Now, so that a large first wave is not written, read back and written again.
        if wave_of.get(it.id) == 0 and not plan.is_paced:
            members.order_install(work, rollout, member, it, placer)
        work.db.add(member)
    progress.advance(work, rollout)
    return rollout


def pin(work: Work, device: Device, model: str, version: str | None, accept_changes: bool) -> None:
    """Keep rollouts and bundles away from it. With a version, it first goes to that one.

    A pin on an earlier release is a way back, so it is compared no more than a rollback is.
    """
    if not version:
        hold(work, [device], model)
        return
    device.pins = tuple(it for it in device.pins if it != model)
    wanted, now = check_installable(work, model, version), device.serving(model)
    serving = work.db.get(Release, (model, now.version)) if now else None
    plan = Plan(
        select={"name": device.name},
        soak_seconds=0,
        min_samples=0,
        roll_back=False,
        accept_changes=accept_changes or bool(serving and wanted.published < serving.published),
    )
    start(work, model, version, plan).followed = False
    device.pins = (*device.pins, model)


def hold(work: Work, devices: Sequence[Device], model: str) -> None:
    """Pin each to the release that it serves."""
    audience.supersede(work, model, {it.id for it in devices}, before=LAST_ID, step=Step.SKIPPED)
    for device in devices:
        device.pins = tuple(dict.fromkeys((*device.pins, model)))


def unpin(work: Work, device: Device, model: str) -> None:
    """It rejoins the latest rollout that matches it."""
    if model not in device.pins:
        raise ConflictError(f"{device.name} has no pin on {model}.")
    device.pins = tuple(it for it in device.pins if it != model)
    intent = assignments.intent_of(work, device, model)
    if intent and intent.rollout and not find_rollout(work, intent.rollout).followed:
        work.rows.delete(intent)
        standing.refresh(work, device)
        query = (
            select(Member).join(Rollout).where(Member.device == device.id, Rollout.model == model)
        )
        for member in work.db.exec(query.where(col(Rollout.followed))):
            members.settle(member, Step.SKIPPED, "It was pinned.")
    audience.catch_up(work, device)


def find_rollout(work: Work, rollout_id: int) -> Rollout:
    if (rollout := work.db.get(Rollout, rollout_id)) is None:
        raise UnknownError(f"There is no rollout {rollout_id}. See `edgefleet rollout list`.")
    return rollout


def pause(work: Work, rollout: Rollout) -> None:
    """Installs that have begun finish, because calling them off would waste their downloads."""
    _require(rollout, "pause")
    rollout.state, rollout.reason = State.PAUSED, "An operator paused it."
    for member, device in members_of(work, rollout, members.at(Step.WAITING)):
        members.call_off(work, rollout, member, device, Step.PENDING, "")


def resume(work: Work, rollout: Rollout) -> None:
    """After a halt, this accepts the failures so far, and the other gates gather evidence anew."""
    _require(rollout, "resume")
    if rollout.awaits_approval:
        promote(work, rollout)
        return
    for member, device in members_of(work, rollout) if rollout.state == State.HALTED else ():
        silent = member.state == Step.UPDATED and not is_online(device, work.now)
        member.excused, member.new = silent or member.state == Step.FAILED, Stats()
    _run(work, rollout)


def promote(work: Work, rollout: Rollout) -> None:
    """Approve the next wave, or pass the present one without waiting for its evidence."""
    _require(rollout, "promote")
    rollout.state = State.RUNNING
    passed_over = {"outcome": "not judged", "sentence": "An operator passed the wave without it."}
    rollout.findings = tuple(
        replace(it, **passed_over) if it.outcome == "wait" else it for it in rollout.findings
    )
    pacing.order_due(work, rollout)
    progress.pass_wave(work, rollout)
    progress.advance(work, rollout)


def retry(work: Work, rollout: Rollout) -> None:
    """Try again where it failed or had no artifact. After a rollback, begin at the first wave."""
    check_installable(work, rollout.model, rollout.version)
    again = [Step.FAILED, Step.SKIPPED]
    if rollout.reverting:
        again += [Step.CANCELLED, Step.ROLLING_BACK, Step.ROLLED_BACK]
        rollout.wave, rollout.reverting = 0, False
    else:
        _require(rollout, "retry")
    for member, device in members_of(work, rollout):
        intent = assignments.intent_of(work, device, rollout.model)
        if member.state in again:
            overtaken = intent is not None and (intent.rollout or 0) > rollout.id
            members.settle(member, Step.SUPERSEDED if overtaken else Step.PENDING)
        member.excused, member.new = False, Stats()
    rollout.soaking_since, rollout.wave_began, rollout.awaits_approval = None, work.now, False
    _run(work, rollout)


def abort(work: Work, rollout: Rollout, reason: str = "An operator aborted it.") -> None:
    """Stop new installs, for devices that enrol later too. Those that have switched keep it."""
    if rollout.state != State.ABORTED:
        _require(rollout, "abort")
        rollout.state, rollout.reason = State.ABORTED, reason
        progress.call_off_unfinished(work, rollout, Step.CANCELLED)
        resolve_for_rollout(work, progress.STALLED, rollout.id)


def roll_back(work: Work, rollout: Rollout) -> None:
    """Abort, and send each device back to what it had before. A repeat retries failures."""
    if not rollout.reverting:
        rollout.reason = "An operator rolled it back."
    rollout.state, rollout.reverting = State.ABORTED, True
    members.order_returns(work, rollout)
    progress.advance(work, rollout)


VERBS: dict[str, Callable[[Work, Rollout], None]] = {
    "pause": pause,
    "resume": resume,
    "promote": promote,
    "abort": abort,
    "retry": retry,
    "rollback": roll_back,
}


# Each verb's participle, and the states that allow it until a rollback begins.
_RULES = {
    "pause": ("paused", (State.RUNNING, State.PAUSED)),
    "resume": ("resumed", OPEN),
    "promote": ("promoted", (State.RUNNING, State.PAUSED)),
    "retry": ("retried", (*OPEN, State.COMPLETED)),
    "abort": ("aborted", (*OPEN, State.COMPLETED)),
}


def allowed(rollout: Rollout) -> set[str]:
    if rollout.reverting:
        return {"retry", "rollback"}
    return {"rollback", *(verb for verb, (_, states) in _RULES.items() if rollout.state in states)}


def in_a_word(rollout: Rollout) -> str:
    going = rollout.reverting and rollout.state != State.ROLLED_BACK
    return "rolling back" if going else str(rollout.state)


def _run(work: Work, rollout: Rollout) -> None:
    rollout.state = State.RUNNING
    progress.advance(work, rollout)


def _require(rollout: Rollout, verb: str) -> None:
    done, states = _RULES[verb]
    if rollout.state not in states or rollout.reverting:
        raise ConflictError(
            f"Rollout {rollout.id} is {in_a_word(rollout)}, so it cannot be {done}."
        )
