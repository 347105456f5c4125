"""The tests between waves, for each target apart. No I/O.

A device is compared with its own past, because sites differ. What the devices still on the old
release did over the same time is then allowed for, because days differ too.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from edgefleet_common.units import FACTOR_GATES
from edgefleet_server.domain.plan import OUTCOMES, Finding, Plan, Thresholds
from edgefleet_server.domain.site_tests import SiteTests
from edgefleet_server.rollouts.gates import counts, devices, generation, quality, sites, traffic
from edgefleet_server.rollouts.gates.cohort import (
    NO_DOORS,
    NO_TESTS,
    NOTHING_KNOWN,
    Cohort,
    Doors,
    Observed,
    ReleaseFacts,
)

# Each is given its threshold, and is not asked if that is off.
_GATES: dict[str, Callable[[Cohort, float], Finding]] = {
    "installs": devices.installs,
    "silence": devices.silence,
    "errors": traffic.errors,
    "latency": traffic.latency,
    "memory": traffic.memory,
    "predictions": quality.predictions,
    "confidence": quality.confidence,
    "detections": quality.detections,
    "counts": counts.counts,
    "endings": generation.endings,
    "accuracy": quality.accuracy,
}
_ON_COST = ("latency", "memory")
_ON_ANSWERS = ("predictions", "confidence", "detections", "counts", "endings")


def examine(
    plan: Plan,
    wave: int,
    seen: Sequence[Observed],
    release: ReleaseFacts = NOTHING_KNOWN,
    doors: Doors = NO_DOORS,
    tests: SiteTests = NO_TESTS,
) -> list[Finding]:
    """Asks every gate about every target. One with nothing to judge says so, and holds nothing."""
    by_target = defaultdict(list)
    for device in seen:
        by_target[device.target].append(device)
    findings = []
    for target, members in sorted(by_target.items()):
        cohort = Cohort(plan, wave, target, members, release, doors, tests)
        installs, *others, posted = (_ask(cohort, gate) for gate in _GATES)
        findings += [installs, devices.agreement(cohort), traffic.samples(cohort), *others]
        findings.append(_with_site_tests(cohort, posted))
    return findings


def _with_site_tests(cohort: Cohort, posted: Finding) -> Finding:
    """Joins the two kinds of evidence on accuracy. The worse verdict counts."""
    limit = cohort.plan.gates.accuracy
    if limit is None or (tested := sites.accuracy(cohort, limit)) is None:
        return posted
    if not (judged := [it for it in (tested, posted) if it.outcome != "not judged"]):
        return tested
    worst = max(judged, key=lambda it: OUTCOMES.index(it.outcome))
    return replace(worst, sentence=" ".join(it.sentence for it in judged))


def _ask(cohort: Cohort, gate: str) -> Finding:
    plan, limit = cohort.plan, getattr(cohort.plan.gates, gate)
    if gate == "accuracy" and (waiting := quality.too_few_labels(cohort)):
        return waiting
    if limit is None or (gate in FACTOR_GATES and not limit):
        return cohort.not_judged(gate, "It is turned off.")
    if gate != "installs" and not plan.watches_traffic:
        return cohort.not_judged(gate, "This rollout watches no traffic.")
    if gate != "installs" and not cohort.updated:
        return cohort.not_judged(gate, f"No {cohort.target} device has switched yet.")
    if gate in _ON_ANSWERS and plan.accept_changes and limit == getattr(Thresholds(), gate):
        return cohort.not_judged(gate, "A change in its answers was accepted.")
    if gate in _ON_COST and limit == getattr(Thresholds(), gate):
        limit = round(limit * cohort.growth, 1)
    return _GATES[gate](cohort, limit)
