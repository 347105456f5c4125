"""What an operator can do with a rollout.

Where rollouts of one model overlap, the later one takes the device.
"""

from collections.abc import Callable

from sqlmodel import col, select

from fleet_server.devices import inventory
from fleet_server.devices.placement import choices_for
from fleet_server.errors import ConflictError, UnknownError
from fleet_server.fleet import Work
from fleet_server.registry.releases import installable
from fleet_server.rollouts import members, progress, waves
from fleet_server.rollouts.members import members_of
from fleet_server.rollouts.states import OPEN, UNFINISHED, State, Step
from fleet_server.store.tables import Device, Intent, Member, Plan, Rollout


def start(work: Work, model: str, version: str, plan: Plan) -> Rollout:
    waves.wave_ends(plan.waves, 0)
    artifacts = installable(work, model, version)
    devices = inventory.select_devices(work, plan.select)
    placed = {device.id: choices_for(device, artifacts) for device in devices}
    candidates = [
        waves.Candidate(device.id, choices[0].target, inventory.is_online(device, work.now))
        for device in devices
        if (choices := placed[device.id][0])
    ]
    if not candidates:
        why = f"For {devices[0].name}: {placed[devices[0].id][1]}"
        raise ConflictError(f"No selected device can run {model}:{version}. {why}")

    wave_of = waves.divide(candidates, plan.waves, f"{model}:{version}")
    _supersede(work, model, set(wave_of))
    count = max(wave_of.values()) + 1
    rollout = Rollout(
        model=model, version=version, plan=plan, state=State.RUNNING, waves=count, created=work.now
    )
    work.db.add(rollout)
    work.db.flush()
    for device in devices:
        choices, why_not = placed[device.id]
        member = Member(rollout=rollout.id, device=device.id, wave=wave_of.get(device.id, 0))
        if choices:
            member.target = choices[0].target
            members.settle(member, Step.PENDING)
        else:
            members.settle(member, Step.SKIPPED, f"No artifact suits it. {why_not}")
        work.db.add(member)
    progress.advance(work, rollout)
    return rollout


def find_rollout(work: Work, rollout_id: int) -> Rollout:
    if (rollout := work.db.get(Rollout, rollout_id)) is None:
        raise UnknownError(f"There is no rollout {rollout_id}. See `edgefleet rollout list`.")
    return rollout


def pause(work: Work, rollout: Rollout) -> None:
    """Installs that have begun finish, because calling them off would waste their downloads."""
    _require(rollout, "paused", State.RUNNING, State.PAUSED)
    rollout.state, rollout.reason = State.PAUSED, "An operator paused it."
    for member, device in members_of(work, rollout):
        if member.state == Step.WAITING:
            members.call_off(work, rollout, member, device, Step.PENDING, "")


def resume(work: Work, rollout: Rollout) -> None:
    """After a halt, this accepts the failures so far."""
    _require(rollout, "resumed", *OPEN)
    if rollout.state == State.HALTED:
        failed = [member for member, _ in members_of(work, rollout) if member.state == Step.FAILED]
        rollout.failures_accepted = len(failed)
    _run(work, rollout)


def promote(work: Work, rollout: Rollout) -> None:
    """Pass the present wave without waiting for its devices or its evidence."""
    _require(rollout, "promoted", State.RUNNING, State.PAUSED)
    rollout.state = State.RUNNING
    progress.order_due(work, rollout, members_of(work, rollout))
    progress.pass_wave(rollout)
    progress.advance(work, rollout)


def retry(work: Work, rollout: Rollout) -> None:
    """Try again on the devices where it failed, or for which it had no artifact."""
    _require(rollout, "retried", *OPEN, State.COMPLETED)
    installable(work, rollout.model, rollout.version)
    for member, device in members_of(work, rollout):
        intent = work.db.get(Intent, (device.id, rollout.model))
        if member.state in (Step.FAILED, Step.SKIPPED):
            overtaken = intent is not None and intent.rollout > rollout.id
            members.settle(member, Step.SUPERSEDED if overtaken else Step.PENDING)
    rollout.failures_accepted, rollout.soaking_since = 0, None
    _run(work, rollout)


def abort(work: Work, rollout: Rollout, reason: str = "An operator aborted it.") -> None:
    """Stop new installs. Devices that have switched keep the release."""
    if rollout.state != State.ABORTED:
        _require(rollout, "aborted", *OPEN)
        rollout.state, rollout.reason = State.ABORTED, reason
        progress.call_off_unfinished(work, rollout, Step.CANCELLED)


def roll_back(work: Work, rollout: Rollout) -> None:
    """Abort, and send each device back to what it had before. A repeat retries failures."""
    for member, device in members_of(work, rollout):
        if member.state not in (Step.SKIPPED, Step.ROLLING_BACK, Step.ROLLED_BACK):
            members.order_return(work, rollout, member, device)
    rollout.state, rollout.reverting = State.ABORTED, True
    progress.advance(work, rollout)


VERBS: dict[str, Callable[[Work, Rollout], None]] = {
    "pause": pause,
    "resume": resume,
    "promote": promote,
    "abort": abort,
    "retry": retry,
    "rollback": roll_back,
}


def _run(work: Work, rollout: Rollout) -> None:
    rollout.state = State.RUNNING
    progress.advance(work, rollout)


def _require(rollout: Rollout, done: str, *allowed: State) -> None:
    if rollout.state not in allowed:
        raise ConflictError(f"Rollout {rollout.id} is {rollout.state}, so it cannot be {done}.")


def _supersede(work: Work, model: str, devices: set[str]) -> None:
    query = select(Rollout, Member, Device).select_from(Rollout).join(Member).join(Device)
    unfinished = col(Member.state).in_([*UNFINISHED, Step.ROLLING_BACK])
    for rollout, member, device in work.db.exec(
        query.where(Rollout.model == model, unfinished)
    ).all():
        if device.id in devices:
            members.call_off(
                work, rollout, member, device, Step.SUPERSEDED, "A later rollout has it."
            )
