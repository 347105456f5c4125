"""Decides whether a serving release is committed, repaired or rolled back."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

from edgefleet_agent.decisions.lifecycle import ModelState
from edgefleet_agent.shortage import TOO_MUCH_MEMORY
from edgefleet_ota.assignment import Limits
from edgefleet_ota.messages import Installed, Problem
from edgefleet_ota.telemetry import percentile

# The limits are looser for a release that has passed its trial.
TRIAL_CRASHES, LATER_CRASHES = 3, 6
TRIAL_ERROR_SHARE, LATER_ERROR_SHARE = 0.02, 0.5
TRIAL_ERRORS, LATER_ERRORS = 3, 20
LATER_WINDOW_SECONDS = 600  # After its trial, a release is judged by periods of this length.
FEWEST_FOR_A_PERCENTILE = 20
CRASHES_BEFORE_THE_CPU = 2
TOO_SLOW = "too_slow"


@dataclass
class Health:
    """What the serving release has done lately. Its trial and any rollback go by this."""

    since: float
    requests: int = 0
    errors: int = 0
    crashes: int = 0  # Hangs too.
    last_trouble: str = ""
    latency: Counter[int] = field(default_factory=Counter)

    @property
    def keeps_crashing(self) -> bool:
        """Whether its workers die so often that it should leave its accelerator."""
        return self.crashes >= CRASHES_BEFORE_THE_CPU


@dataclass(frozen=True, kw_only=True)
class Observation:
    """One model's workers at one moment."""

    now: float
    health: Health
    active: Installed | None  # What the active worker has loaded.
    memory_bytes: int  # That it uses.
    memory_budget: int  # The whole budget, because one model's leak is no fault of the others.
    standby_needed_until: float = 0


class Action(Enum):
    WAIT = auto()
    REPAIR = auto()
    COMMIT = auto()
    RELEASE_STANDBY = auto()


@dataclass(frozen=True)
class RollBack:
    problem: Problem


def judge(model: ModelState, seen: Observation) -> Action | RollBack:
    """What to do now about the model's current release."""
    health, limits = seen.health, model.limits
    if model.current and model.current.version in model.withdrawn:
        return RollBack(withdrawal(model.current))
    if seen.active is None:
        return Action.WAIT
    if seen.active != model.current:  # It did not load, and a fallback answers for it.
        return RollBack(model.repair_failure) if model.repair_failure else Action.REPAIR
    fault = _find_fault(health, limits, on_trial=model.untried)
    if fault := fault or too_large(seen.memory_bytes, seen.memory_budget, limits):
        return RollBack(fault)
    has_time_passed = seen.now - health.since >= limits.trial_seconds
    # A release that nobody has asked anything has shown nothing, however long it has run.
    if model.untried and has_time_passed and health.requests >= limits.trial_requests:
        return Action.COMMIT
    if seen.now > seen.standby_needed_until and (has_time_passed or not model.untried):
        return Action.RELEASE_STANDBY  # A device does not hold two models for ever.
    return Action.WAIT


def is_window_over(model: ModelState, seen: Observation) -> bool:
    """Whether to count from zero again. A trial is one window, however long it takes."""
    is_old = seen.now - seen.health.since > LATER_WINDOW_SECONDS
    return is_old and seen.active is not None and not model.untried


def may_load_standby(model: ModelState, active: Installed | None) -> bool:
    """Whether the release before may be loaded beside the current one."""
    is_alone = not model.has_candidate  # Never three workers.
    return bool(model.fallbacks) and is_alone and active == model.current


def withdrawal(release: Installed) -> Problem:
    return Problem("withdrawn", f"Version {release.version} was withdrawn.")


def too_slow(milliseconds: float | None, limits: Limits) -> Problem | None:
    if milliseconds and limits.latency_ms and milliseconds > limits.latency_ms:
        message = f"It takes {milliseconds:.1f} ms, and the limit is {limits.latency_ms:g} ms."
        return Problem(TOO_SLOW, message)
    return None


def too_large(used: int, room: int, limits: Limits) -> Problem | None:
    limit = min(limits.memory_bytes or room, room)
    if used > limit:
        message = f"It uses {used / 1e6:.0f} MB of memory, and the limit is {limit / 1e6:.0f} MB."
        return Problem(TOO_MUCH_MEMORY, message)
    return None


def _find_fault(seen: Health, limits: Limits, *, on_trial: bool) -> Problem | None:
    crashes, errors, share = (
        (TRIAL_CRASHES, TRIAL_ERRORS, TRIAL_ERROR_SHARE)
        if on_trial
        else (LATER_CRASHES, LATER_ERRORS, LATER_ERROR_SHARE)
    )
    last = seen.last_trouble[:300]
    if seen.crashes >= crashes:
        return Problem("crashed", f"Its worker crashed or hung {seen.crashes} times. {last}")
    if seen.errors >= errors and seen.errors > share * seen.requests:
        return Problem("errors", f"It failed {seen.errors} of {seen.requests} requests. {last}")
    if on_trial and sum(seen.latency.values()) >= FEWEST_FOR_A_PERCENTILE:
        return too_slow(percentile(seen.latency, 0.95), limits)
    return None
