"""Decides how an order is carried out: which artifact, under what limits, and when to give up."""

from collections.abc import Mapping
from enum import Enum, auto

from edgefleet_agent.decisions import timing
from edgefleet_agent.decisions.lifecycle import ModelState, Phase
from edgefleet_agent.shortage import TOO_MUCH_MEMORY, ShortageError
from edgefleet_ota.assignment import Limits
from edgefleet_ota.messages import Installed, Problem

INTERRUPTIONS_BEFORE_A_PAUSE = 3
LACK_OF_ROOM = (TOO_MUCH_MEMORY, "crashed", ShortageError.code)  # The codes that it can show as.
NEWER_ORDER = "A newer order took over."


class ShadowOutcome(Enum):
    WAIT = auto()  # For more inputs.
    SWITCH = auto()
    REFUSE = auto()
    DISCARD = auto()  # Its order has gone.


def pause_after(interruptions: int) -> float:
    """The seconds to wait after a start, before the next try.

    Loading a release may be what takes the board down, so the old one gets time to serve.
    """
    excess = interruptions - INTERRUPTIONS_BEFORE_A_PAUSE
    return 4 * 2.0 ** min(excess, 10) if excess >= 0 else 0


def candidates(model: ModelState) -> list[Installed]:
    """The artifacts to try, best first.

    What needs no network comes first in a rollback, and after a restart.
    """
    order, current = model.order, model.current
    if current is None or model.order_unmet or model.wants_better_artifact:
        offered = [Installed(order.version or "", it.target, it.manifest) for it in order.choices]
        if current and model.wants_better_artifact:
            offered = offered[: offered.index(current)]
        return sorted(
            offered, key=lambda it: (it != model.staged, order.rollback and it not in model.held)
        )
    others = (Installed(current.version, it.target, it.manifest) for it in model.choices)
    return list(dict.fromkeys([current, *others]))


def held_rollback(model: ModelState) -> Installed | None:
    """The fallback that the order goes back to, if it does. That needs no fetching or proving."""
    wanted = candidates(model)[0]
    return wanted if model.order.rollback and wanted in model.fallbacks else None


def why_cancelled(begun: ModelState, now: ModelState) -> str | None:
    """Why an install that began with one record must stop, given the latest."""
    if (now.order, now.failure) != (begun.order, begun.failure):
        return NEWER_ORDER
    if now.phase not in (Phase.FETCHING, Phase.PROVING):
        return "A rollback cancelled the update."
    return None


def limits_for(model: ModelState) -> Limits:
    """The limits that a candidate must meet. A repair has those of the first install."""
    return model.order.limits if model.order_unmet else model.limits


def may_stop_first(
    model: ModelState, active: Installed | None, code: str, *, is_generator: bool = False
) -> bool:
    """Whether to stop the active worker for a candidate that failed beside it, with this code.

    A generator needs no leave for that if memory is short, as few devices can hold two.
    """
    is_a_fallback = active is not None and active != model.current
    may_stop = not model.order.shadow if model.order_unmet else is_a_fallback
    is_allowed = limits_for(model).stop_then_start or (is_generator and code == TOO_MUCH_MEMORY)
    return is_allowed and may_stop and code in LACK_OF_ROOM


def is_worth_retrying(model: ModelState, failures: Mapping[Installed, Problem]) -> bool:
    """Whether to try again later, after every candidate has failed.

    What has worked here before is not given up because the device is short of something.
    """
    has_worked = () if model.wants_better_artifact else model.held
    return any(
        problem.code in ((*LACK_OF_ROOM, "hung") if it in has_worked else (ShortageError.code,))
        for it, problem in failures.items()
    )


def baseline(model: ModelState, new: Installed, *, old_loads: bool) -> Installed | None:
    """The release to compare a candidate with. None for a repair, or if the old one is no guide."""
    old = model.current
    if old_loads and model.wants_better_artifact:
        return old
    if not old or not model.order_unmet or not old_loads or old.version in model.withdrawn:
        return None
    return None if old.version == new.version else old


def shadow_outcome(
    model: ModelState, fault: Problem | None, *, passed: bool, old_loads: bool
) -> ShadowOutcome:
    """What to do with a candidate that has been seeing live inputs."""
    if model.phase is not Phase.SHADOWING:
        return ShadowOutcome.DISCARD
    if fault:
        return ShadowOutcome.REFUSE
    # With the old release unable to load, no input will come, and any answer beats none.
    return ShadowOutcome.SWITCH if passed or not old_loads else ShadowOutcome.WAIT


def artifacts_to_keep(model: ModelState) -> tuple[Installed, ...]:
    kept = (*model.held, *(() if model.order_unmet else model.faster))  # An update needs the room.
    kept += tuple(timing.contenders(model) if timing.is_due(model) else ())
    return (*kept, *candidates(model)) if model.is_updating else kept
