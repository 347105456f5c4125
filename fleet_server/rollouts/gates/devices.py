"""Gates on what became of the devices."""

from fleet_server.rollouts.gates.cohort import Cohort, names, weigh
from fleet_server.rollouts.plan import Finding
from fleet_server.rollouts.states import IN_FLIGHT, Step


def installs(cohort: Cohort) -> Finding | None:
    """Failed installs and local rollbacks. With fewer than 50 devices, one is too many."""
    limit, target = cohort.plan.gates.installs, cohort.target
    tried = [it for it in cohort.members if it.step in (Step.UPDATED, Step.FAILED, *IN_FLIGHT)]
    if limit is None or not tried:
        return None
    failed = [it for it in tried if it.step == Step.FAILED and not it.excused]
    sentence = f"It failed on {len(failed)} of {len(tried)} {target} devices"
    sentence += f": {names(failed)}. {failed[-1].reason}" if failed else "."
    share = len(failed) / len(tried)
    return Finding(
        "installs", target, "fail" if share > limit else "pass", sentence, share, limit, len(tried)
    )


def agreement(cohort: Cohort) -> Finding | None:
    """Each device judges its own shadow, and one that refuses is a failed install."""
    limit, seen = (
        cohort.plan.min_agreement,
        [it.agreement for it in cohort.members if it.agreement and not it.excused],
    )
    if limit is None or not seen:
        return None
    compared = sum(it.compared for it in seen)
    mean = sum(it.mean * it.compared for it in seen) / max(compared, 1)
    shadowing = [it for it in cohort.members if it.step == Step.SHADOWING and it.online]
    if shadowing:
        needed = sum(it.needed for it in seen)
        sentence = f"Waiting for live inputs on {names(shadowing)}: {compared} of {needed}."
        return Finding("agreement", cohort.target, "wait", sentence, mean, limit, compared)
    sentence = f"On {cohort.target} its agreement was {mean:.0%} over {compared} live inputs."
    refused = mean < limit and any(
        it.step == Step.FAILED and not it.excused for it in cohort.members
    )
    return Finding(
        "agreement", cohort.target, "fail" if refused else "pass", sentence, mean, limit, compared
    )


def silence(cohort: Cohort) -> Finding | None:
    """One silent device may be a power cut, so it takes a second to fail the gate."""
    usual, target = cohort.plan.gates.silence, cohort.target
    fresh = [it for it in cohort.updated if it.wave == cohort.wave and not it.excused]
    if usual is None or not fresh:
        return None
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
