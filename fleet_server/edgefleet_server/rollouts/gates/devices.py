"""Gates on what became of the devices."""

from edgefleet_ota.comparison import FEWEST_SAMPLES, FLOOR
from edgefleet_server.domain.plan import Finding
from edgefleet_server.domain.states import IN_FLIGHT, Step
from edgefleet_server.rollouts.gates.cohort import Cohort, names, weigh


def installs(cohort: Cohort, limit: float) -> Finding:
    """Judges failed installs and local rollbacks. With fewer than 50 devices, one is too many."""
    target = cohort.target
    tried = [it for it in cohort.members if it.step in (Step.UPDATED, Step.FAILED, *IN_FLIGHT)]
    tried = [it for it in tried if it.excused or not cohort.is_excused(it)]
    if not tried:
        return cohort.not_judged("installs", f"No {target} device has tried it yet.")
    failed = [it for it in tried if it.step == Step.FAILED and not it.excused]
    sentence = f"It failed on {len(failed)} of {len(tried)} {target} devices"
    sentence += f": {names(failed)}. {failed[-1].reason}" if failed else "."
    share = len(failed) / len(tried)
    return Finding(
        "installs", target, "fail" if share > limit else "pass", sentence, share, limit, len(tried)
    )


def agreement(cohort: Cohort) -> Finding:
    """Sums up the devices' own comparisons. A device that refuses is also a failed install."""
    plan, target = cohort.plan, cohort.target
    limit = FLOOR if plan.min_agreement is None else plan.min_agreement
    devices = [it for it in cohort.members if it.compared and not cohort.is_excused(it)]
    seen = [it.compared.agreement for it in devices if it.compared]
    compared = sum(it.compared for it in seen)
    mean = sum(it.mean * it.compared for it in seen) / compared if compared else None
    shadowing = [it for it in cohort.members if it.step == Step.SHADOWING and it.online]
    if shadowing and (plan.shadow or not any(it.is_compared for it in devices)):
        needed = sum(it.needed for it in seen)
        sentence = f"Waiting for live inputs on {names(shadowing)}: {compared} of {needed}."
        return Finding("agreement", target, "wait", sentence, mean, limit, compared)
    sentence = f"On {target} its agreement was {mean or 0:.0%} over {compared} live inputs."
    if refusing := [it for it in devices if it.compared and it.compared.refused]:
        sentence = sentence if compared else f"{names(refusing)} refused it for its answers."
        return Finding("agreement", target, "fail", sentence, mean, limit, compared)
    if not compared and any(it.settled_by_labels for it in seen):
        return cohort.not_judged("agreement", "Labelled samples stood in for live inputs.")
    if any(it.settled_by_labels for it in seen):
        sentence += " The labels that were posted show that it is no worse."
        return Finding("agreement", target, "pass", sentence, mean, None, compared)
    enough = compared >= FEWEST_SAMPLES or any(it.is_compared for it in devices)
    if mean is not None and enough and mean >= limit - 1e-4:
        return Finding("agreement", target, "pass", sentence, mean, limit, compared)
    vouched = cohort.comparison and cohort.comparison.settled_by_labels
    if mean is not None and enough and not vouched:
        return cohort.not_judged("agreement", f"{sentence} Chance could explain that.")
    return _recorded_agreement(cohort)


def _recorded_agreement(cohort: Cohort) -> Finding:
    """Judges agreement by the builder's data, where no device has compared live inputs."""
    found, target = cohort.comparison, cohort.target
    if cohort.plan.accept_changes:
        return cohort.not_judged("agreement", "A change in its answers was accepted.")
    if not any(it.replaces for it in cohort.members):
        return cohort.not_judged("agreement", f"It replaces no other release on {target}.")
    passed = [it for it in found.checks if it.outcome == "pass"] if found else []
    sentences = [it.sentence for it in passed if it.subject in ("score", "answers")]
    if not found or not sentences:
        return cohort.not_judged("agreement", f"Its answers were not compared on {target}.")
    sentence = " ".join([f"By the builder's data, not by that on {target}:", *sentences])
    limit = None if found.settled_by_labels else FLOOR
    return Finding("agreement", target, "pass", sentence, found.agreement, limit, found.samples)


def silence(cohort: Cohort, usual: float) -> Finding:
    """Judges devices that fell silent after the switch. One may be a power cut, so it takes two."""
    target = cohort.target
    fresh = [it for it in cohort.updated if it.wave == cohort.wave and not it.excused]
    if not fresh:
        return cohort.not_judged("silence", f"No {target} device has switched in this wave.")
    others = [it for it in cohort.members if it.wave != cohort.wave and it.spoke]
    usual = max(usual, 2 * sum(it.silent for it in others) / max(len(others), 1))
    silent, away = [it for it in fresh if it.silent], [it for it in fresh if not it.online]
    share = len(silent) / len(fresh)
    outcome = weigh(len(silent), len(fresh), usual, share) if share > 5 * usual else "pass"
    sentence = f"{len(silent)} of {len(fresh)} {target} devices fell silent after the switch"
    sentence += f": {names(silent)}." if silent else "."
    if outcome != "fail" and 2 * len(away) >= len(fresh):
        outcome, sentence = (
            "wait",
            f"Waiting to hear again from {names(away)}, offline since the switch.",
        )
    elif outcome == "wait":
        outcome = "pass"  # Most are speaking, and no later report could settle the rest.
    return Finding("silence", target, outcome, sentence, share, usual, len(fresh))
