"""Decides what a running rollout does next, from stored evidence. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from fleet_server.rollouts.states import UNFINISHED, Step
from fleet_server.store.tables import Plan


@dataclass(frozen=True)
class Evidence:
    """About one device whose wave has begun."""

    name: str
    wave: int
    target: str | None
    step: str
    reason: str
    online: bool
    samples: int


class Action(Enum):
    WAIT = auto()
    SOAK = auto()  # Wait, with the soak's clock running.
    PASS = auto()
    HALT = auto()


@dataclass(frozen=True)
class Decision:
    action: Action
    reason: str = ""


def judge(
    plan: Plan, seen: Sequence[Evidence], *, last: bool, soaked: float, failures_accepted: int
) -> Decision:
    """An offline device holds up only the last wave, or one where its target is unproven."""
    failed = [it for it in seen if it.step == Step.FAILED]
    if len(failed) > failures_accepted:
        return Decision(Action.HALT, f"It failed on {_names(failed)}. {failed[-1].reason}")

    updated = [it for it in seen if it.step == Step.UPDATED]
    proven = {it.target for it in updated}
    unfinished = [it for it in seen if it.step in UNFINISHED]
    if awaited := [it for it in unfinished if it.online or it.target not in proven]:
        return _wait_for(Action.WAIT, awaited)

    if soaked < plan.soak_seconds:
        return Decision(Action.SOAK, f"The wave soaks for {plan.soak_seconds:g} s.")
    for target in sorted(filter(None, proven)):
        samples = sum(it.samples for it in updated if it.target == target)
        if samples < plan.min_samples:
            reason = f"Waiting for requests on {target}: {samples} of {plan.min_samples}."
            return Decision(Action.SOAK, reason)
    return _wait_for(Action.SOAK, unfinished) if last and unfinished else Decision(Action.PASS)


def _wait_for(action: Action, devices: Sequence[Evidence]) -> Decision:
    offline = "" if any(it.online for it in devices) else ", offline"
    return Decision(action, f"Waiting for {_names(devices)}{offline}.")


def _names(devices: Sequence[Evidence]) -> str:
    more = f" and {len(devices) - 3} more" if len(devices) > 3 else ""
    return ", ".join(it.name for it in devices[:3]) + more
