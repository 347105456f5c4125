"""The part of the `accuracy` gate that judges devices' tests on their own labelled samples.

A site whose samples show the release to be worse is held. That halts the rollout only if nothing
speaks for the release: no labels of the builder's or the server's, and no other site.
"""

from edgefleet_common.wording import name_some
from edgefleet_ota.comparison.scores import BEYOND_DOUBT
from edgefleet_ota.comparison.sites import summed
from edgefleet_server.domain.plan import Finding, Outcome
from edgefleet_server.domain.site_tests import OVERRIDE
from edgefleet_server.rollouts.gates.cohort import Cohort

_ASKING = "Other sites with labelled samples must show whether it is worse there too."


def needs_witness(finding: Finding) -> bool:
    return finding.outcome == "wait" and _ASKING in finding.sentence


def accuracy(cohort: Cohort, limit: float) -> Finding | None:
    """Returns None if no device has tried the release on its samples."""
    sites, target = cohort.sites, cohort.target
    tests = [it for it in sites.tests if it.target == target]
    if not tests:
        return None
    stopped = sorted({it.site for it in tests if it.refused or it.site in sites.worse})
    others = [it.tally for it in cohort.passed_tests]
    whole = summed(others or (it.tally for it in tests))
    new, old = whole.new_right / whole.samples, whole.old_right / whole.samples
    said = (
        f"On {whole.samples} labelled samples of {_counted(len(others or tests))} on {target} "
        f"it is {new:.1%} right, against {old:.1%}."
    )
    outcome: Outcome = "pass" if whole.is_no_worse else "not judged"
    if stopped:
        outcome, more = _after_refusals(cohort)
        where = name_some(stopped, 3)
        figures = f"Elsewhere, o{said[1:]}" if others else said
        said = f"It is worse on the devices' own samples at {where}. {more} {figures}"
    is_clear = whole.gain * whole.samples < -BEYOND_DOUBT * whole.squares**0.5
    if others and whole.gain < -limit and is_clear:
        outcome = "fail"
    return Finding("accuracy", target, outcome, said, old - new, limit, whole.samples)


def _after_refusals(cohort: Cohort) -> tuple[Outcome, str]:
    sites = cohort.sites
    against = {it.site for it in sites.tests if it.site in sites.worse and not it.excused}
    backers = len(sites.no_worse) + any(it.settled_by_labels for it in cohort.release.comparisons)
    if against and not sites.has_others:
        return "fail", f"No other device is left to get it. {OVERRIDE}"
    if len(against) <= backers:
        return "held", "It is held there, and goes on to the others."
    if sites.witnesses:
        return "wait", _ASKING
    return "fail", f"Too little shows that it is no worse at the other sites. {OVERRIDE}"


def _counted(devices: int) -> str:
    return f"{devices:,} device{'s' * (devices != 1)}"
