"""Decides what a running rollout does next. A pure function of the plan and the evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from edgefleet_common.units import duration
from edgefleet_server.domain.plan import Finding, Plan
from edgefleet_server.domain.site_tests import Hold, SiteTests
from edgefleet_server.domain.states import UNFINISHED, Step
from edgefleet_server.rollouts.gates import examine
from edgefleet_server.rollouts.gates.cohort import (
    NO_DOORS,
    NO_TESTS,
    NOTHING_KNOWN,
    Doors,
    Observed,
    ReleaseFacts,
    names,
)
from edgefleet_server.rollouts.gates.sites import needs_witness

MAX_WITNESSES = 3  # For a target whose devices fall silent, before anything is known.


class Action(Enum):
    WAIT = "wait"
    SOAK = "soak"  # Wait, with the soak's clock running.
    PASS = "pass"
    HALT = "halt"


@dataclass(frozen=True)
class Judgement:
    action: Action
    sentence: str
    findings: tuple[Finding, ...]
    brought_forward: tuple[str, ...] = ()  # Devices to bring forward into this wave.
    idle: tuple[str, ...] = ()  # Devices that need shadow no longer.
    holds: Mapping[str, Hold] = field(default_factory=dict)  # Sites to leave out from now on.


def judge(
    plan: Plan,
    seen: Sequence[Observed],
    wave: int,
    *,
    last: bool,
    soaked: float,
    release: ReleaseFacts = NOTHING_KNOWN,
    doors: Doors = NO_DOORS,
    tests: SiteTests = NO_TESTS,
) -> Judgement:
    """Decides whether a wave waits, soaks, passes or halts.

    An offline device holds up only the last wave, or one where its target is unproven. Nor does one
    that lacks the traffic to finish shadowing, once another of its target has.
    """
    findings = tuple(examine(plan, wave, seen, release, doors, tests))
    if decided := _by_refusals(plan, wave, findings, tests):
        return decided
    if replacements := _replacements(seen, wave):
        sentence = (
            f"Trying {names(replacements)}, as the devices that were to go first have dropped out."
        )
        return Judgement(Action.WAIT, sentence, findings, tuple(it.name for it in replacements))

    proven = {it.target for it in seen if it.step == Step.UPDATED}
    spared = set() if plan.shadow else {it.target for it in seen if it.is_compared}
    idle = [it for it in seen if it.step == Step.SHADOWING and it.target in spared]
    unfinished = [
        it
        for it in seen
        if it.wave <= wave
        and it.step in UNFINISHED
        and not (it.step == Step.SHADOWING and it.target in spared)
    ]
    if awaited := [it for it in unfinished if it.online or it.target not in proven]:
        return Judgement(Action.WAIT, _waiting_for(awaited), findings)
    if brought_forward := _extra_witnesses(seen, wave, findings):
        sentence = f"Trying {names(brought_forward)} too, to tell a power cut from a bad release."
        return Judgement(Action.WAIT, sentence, findings, tuple(it.name for it in brought_forward))

    lacking = _sentences(findings, "wait")
    if soaked < plan.soak_seconds:
        lacking.insert(0, f"The wave soaks for {duration(plan.soak_seconds)}.")
    if idle and not lacking:
        sentence = f"{names(idle)} had too few inputs to compare it, and will follow the others."
        return Judgement(Action.SOAK, sentence, findings, idle=tuple(it.name for it in idle))
    if last and unfinished:
        lacking.append(_waiting_for(unfinished))
    if lacking:
        return Judgement(Action.SOAK, " ".join(lacking), findings)
    passed = sum(it.outcome == "pass" for it in findings)
    unjudged = sum(it.outcome == "not judged" for it in findings)
    others = f", and {unjudged} could not be judged" * bool(unjudged)
    said = [
        f"Wave {wave + 1} passed {passed} of its checks{others}.",
        *_sentences(findings, "held"),
    ]
    return Judgement(Action.PASS, " ".join(said), findings)


def _by_refusals(
    plan: Plan, wave: int, findings: tuple[Finding, ...], tests: SiteTests
) -> Judgement | None:
    """Halts for a failed gate, or holds a site. It may then ask another site before it goes on."""
    holds = {} if plan.gates.accuracy is None else tests.new_holds
    if failed := _sentences(findings, "fail"):
        return Judgement(Action.HALT, " ".join(failed), findings, holds=holds)
    if holds:
        return Judgement(Action.WAIT, next(iter(holds.values())).reason, findings, holds=holds)
    if doubt := [it for it in findings if it.gate == "accuracy" and needs_witness(it)]:
        first = min(tests.witnesses, key=lambda it: it.wave)
        early = (first.name,) if first.wave > wave else ()
        return Judgement(Action.WAIT, doubt[0].sentence, findings, early)
    return None


def _sentences(findings: Sequence[Finding], outcome: str) -> list[str]:
    return list(dict.fromkeys(it.sentence for it in findings if it.outcome == outcome))[:2]


def _replacements(seen: Sequence[Observed], wave: int) -> list[Observed]:
    """Picks a device for each target whose first devices are held, or have been taken from it."""
    trying = (Step.UPDATED, Step.FAILED, *UNFINISHED)
    tried = (it for it in seen if it.step in trying and not it.is_stopped_by_samples)
    covered = {it.target for it in tried if it.wave <= wave}
    waiting = [it for it in seen if it.target not in covered and it.step == Step.PENDING]
    best_last = sorted(waiting, key=lambda it: (it.online, -it.wave))
    return list({it.target: it for it in best_last}.values())


def _extra_witnesses(
    seen: Sequence[Observed], wave: int, findings: Sequence[Finding]
) -> list[Observed]:
    brought_forward = []
    for target in (it.target for it in findings if it.gate == "silence" and it.outcome == "wait"):
        same_target = [it for it in seen if it.target == target]
        tried = [it for it in same_target if it.wave == wave and it.step == Step.UPDATED]
        if len(tried) < MAX_WITNESSES and all(it.silent or it.online for it in tried):
            brought_forward += [
                it for it in same_target if it.wave > wave and it.online and it.step == Step.PENDING
            ][:1]
    return brought_forward


def _waiting_for(devices: Sequence[Observed]) -> str:
    offline = "" if any(it.online for it in devices) else ", offline"
    return f"Waiting for {names(devices)}{offline}. {devices[0].reason}".strip()
