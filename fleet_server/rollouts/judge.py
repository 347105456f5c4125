"""Decides what a running rollout does next. A pure function of the plan and the evidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from fleet_server.rollouts.gates import examine
from fleet_server.rollouts.gates.cohort import Observed, names
from fleet_server.rollouts.plan import Finding, Plan
from fleet_server.rollouts.states import UNFINISHED, Step
from ota.units import duration

MOST_WITNESSES = 3  # For a target whose devices fall silent, before anything is known.


class Action(Enum):
    WAIT = "wait"
    SOAK = "soak"  # Wait, with the soak's clock running.
    PASS = "pass"
    HALT = "halt"


@dataclass(frozen=True)
class Ruling:
    action: Action
    sentence: str
    findings: tuple[Finding, ...]
    recruits: tuple[str, ...] = ()  # Devices to bring forward into this wave.


def judge(plan: Plan, seen: Sequence[Observed], wave: int, *, last: bool, soaked: float) -> Ruling:
    """An offline device holds up only the last wave, or one where its target is unproven."""
    findings = tuple(examine(plan, wave, seen))
    if failed := [it.sentence for it in findings if it.outcome == "fail"]:
        return Ruling(Action.HALT, " ".join(failed[:2]), findings)

    proven = {it.target for it in seen if it.step == Step.UPDATED}
    unfinished = [it for it in seen if it.wave <= wave and it.step in UNFINISHED]
    if awaited := [it for it in unfinished if it.online or it.target not in proven]:
        return Ruling(Action.WAIT, _waiting_for(awaited), findings)
    if recruits := _recruits(seen, wave, findings):
        sentence = f"Trying {names(recruits)} too, to tell a power cut from a bad release."
        return Ruling(Action.WAIT, sentence, findings, tuple(it.name for it in recruits))

    lacking = [it.sentence for it in findings if it.outcome == "wait"][:2]
    if soaked < plan.soak_seconds:
        lacking.insert(0, f"The wave soaks for {duration(plan.soak_seconds)}.")
    if last and unfinished:
        lacking.append(_waiting_for(unfinished))
    if lacking:
        return Ruling(Action.SOAK, " ".join(lacking), findings)
    return Ruling(Action.PASS, f"Wave {wave + 1} passed {len(findings)} checks.", findings)


def _recruits(seen: Sequence[Observed], wave: int, findings: Sequence[Finding]) -> list[Observed]:
    recruits = []
    for target in (it.target for it in findings if it.gate == "silence" and it.outcome == "wait"):
        kin = [it for it in seen if it.target == target]
        tried = [it for it in kin if it.wave == wave and it.step == Step.UPDATED]
        if len(tried) < MOST_WITNESSES and all(it.silent or it.online for it in tried):
            recruits += [
                it for it in kin if it.wave > wave and it.online and it.step == Step.PENDING
            ][:1]
    return recruits


def _waiting_for(devices: Sequence[Observed]) -> str:
    offline = "" if any(it.online for it in devices) else ", offline"
    return f"Waiting for {names(devices)}{offline}. {devices[0].reason}".strip()
