"""The tests between waves, for each target apart. No I/O.

A device is compared with its own past, because sites differ. What the devices still on the old
release did over the same time is then allowed for, because days differ too.
"""

from collections import defaultdict
from collections.abc import Sequence

from fleet_server.rollouts.gates import devices, quality, traffic
from fleet_server.rollouts.gates.cohort import Cohort, Observed
from fleet_server.rollouts.plan import Finding, Plan

_OWN_CHECKS = (devices.installs, devices.agreement)
_ALL = (
    *_OWN_CHECKS,
    devices.silence,
    traffic.samples,
    traffic.errors,
    traffic.latency,
    traffic.memory,
    quality.predictions,
    quality.confidence,
    quality.accuracy,
)


def examine(plan: Plan, wave: int, seen: Sequence[Observed]) -> list[Finding]:
    """A gate that is off, or has nothing to compare with, gives no finding."""
    by_target = defaultdict(list)
    for device in seen:
        by_target[device.target].append(device)
    cohorts = [Cohort(plan, wave, target, members) for target, members in sorted(by_target.items())]
    gates = _ALL if plan.watches_traffic else _OWN_CHECKS
    return [finding for cohort in cohorts for gate in gates if (finding := gate(cohort))]
