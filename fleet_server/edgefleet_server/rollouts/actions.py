"""What an operator can do with a rollout. Each records a fact, and leaves devices to a sweep."""

from collections.abc import Callable

from edgefleet_server.alerting.alerts import resolve_for_rollout
from edgefleet_server.domain.states import OPEN, UNFINISHED, State, Step
from edgefleet_server.errors import ConflictError, UnknownError
from edgefleet_server.fleet import Work
from edgefleet_server.registry.releases import check_installable
from edgefleet_server.rollouts import members, progress, sweeps
from edgefleet_server.rollouts.history import history_of, next_tick
from edgefleet_server.rollouts.starting import require_started
from edgefleet_server.store.tables.rollouts import Rollout


def find_rollout(work: Work, rollout_id: int) -> Rollout:
    if (rollout := work.db.get(Rollout, rollout_id)) is None:
        raise UnknownError(f"There is no rollout {rollout_id}. See `edgefleet rollout list`.")
    return rollout


def pause(work: Work, rollout: Rollout) -> None:
    """Pauses a rollout. Installs that have begun finish, so that their downloads are not wasted."""
    _require(rollout, "pause")
    rollout.state, rollout.reason = State.PAUSED, "An operator paused it."
    resolve_for_rollout(work, progress.STALLED, rollout.id)
    sweeps.begin(work, rollout.model, urgent=True)


def resume(work: Work, rollout: Rollout) -> None:
    """Resumes a rollout.

    After a halt, this accepts the failures so far, and the other gates gather evidence anew.
    """
    _require(rollout, "resume")
    if rollout.awaits_approval:
        promote(work, rollout)
        return
    if rollout.state == State.HALTED:
        rollout.resume_tick = next_tick(work, rollout.model)
    _run(work, rollout)


def promote(work: Work, rollout: Rollout) -> None:
    """Approves the next wave, or passes the present one without waiting for its evidence."""
    _require(rollout, "promote")
    rollout.state = State.RUNNING
    progress.stop_waiting(work, rollout, "An operator passed the wave without it.")
    progress.pass_wave(work, rollout)


def retry(work: Work, rollout: Rollout) -> None:
    """Tries again where it failed or had no artifact. After a rollback, it begins at wave one."""
    check_installable(work, rollout.model, rollout.version)
    if not rollout.reverting:
        _require(rollout, "retry")
        _require_not_taken_back(work, rollout)
    rollout.retry_tick = next_tick(work, rollout.model)
    rollout.held = {site: it for site, it in rollout.held.items() if not it.on_devices}
    if rollout.reverting:
        rollout.wave, rollout.reverting, rollout.begun_tick = 0, False, rollout.retry_tick
    rollout.soaking_since, rollout.wave_began, rollout.awaits_approval = None, work.now, False
    _run(work, rollout)


def abort(work: Work, rollout: Rollout) -> None:
    """Stops new installs, for devices that enrol later too. Those that have switched keep it."""
    if rollout.state != State.ABORTED:
        _require(rollout, "abort")
        rollout.state, rollout.reason = State.ABORTED, "An operator aborted it."
        progress.stop_waiting(work, rollout)
        sweeps.begin(work, rollout.model, urgent=True)


def roll_back(work: Work, rollout: Rollout) -> None:
    """Takes every device that the rollout selects off its release. A repeat retries failures."""
    if not rollout.reverting:
        rollout.reason = "An operator rolled it back."
    rollout.state = State.ABORTED
    progress.take_back(work, rollout)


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
    if rollout.state == State.WITHDRAWN:
        return set()
    if rollout.reverting:
        return {"retry", "rollback"}
    return {"rollback", *(verb for verb, (_, states) in _RULES.items() if rollout.state in states)}


def state_name(rollout: Rollout) -> str:
    going = rollout.reverting and rollout.state != State.ROLLED_BACK
    return "rolling back" if going else str(rollout.state)


def _run(work: Work, rollout: Rollout) -> None:
    rollout.state, rollout.reason = State.RUNNING, ""
    sweeps.begin(work, rollout.model)


def _require(rollout: Rollout, verb: str) -> None:
    if verb != "abort":
        require_started(rollout)
    done, states = _RULES[verb]
    if rollout.state not in states or rollout.reverting:
        raise ConflictError(
            f"Rollout {rollout.id} is {state_name(rollout)}, so it cannot be {done}."
        )


def _require_not_taken_back(work: Work, rollout: Rollout) -> None:
    for other in history_of(work, rollout.model).rollbacks:
        undid = other.version == rollout.version and other.rollback_tick > rollout.begun_tick
        if undid and not members.has_any(work, rollout, members.at(Step.UPDATED, *UNFINISHED)):
            raise ConflictError(
                f"The rollback of rollout {other.id} took this release back. To bring it again, "
                "retry that one or start a new rollout."
            )
