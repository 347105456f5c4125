"""Gates on how the new release runs."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from edgefleet_ota.telemetry import bucket_of, percentile
from edgefleet_server.domain.plan import OUTCOMES, Finding
from edgefleet_server.domain.stats import Stats
from edgefleet_server.rollouts.gates import generation
from edgefleet_server.rollouts.gates.cohort import Cohort, verdict, weigh

MIN_TIMED = 20
# A busy neighbour or a hot afternoon slows a whole report, so one counts as at most this many.
WORTH_OF_A_REPORT = 2
LATENCY_SLACK_MS, FIRST_SLACK_MS = 1.0, 100.0
# For each percentile: the share of requests past its bound with a good release, and with a bad one.
SLOW_SHARES = {0.95: (0.06, 0.3), 0.5: (0.2, 0.7)}
UNLIKE_SITES = 1.5  # A further allowance where a device has no past of its own.
MEMORY_SLACK_BYTES = 50 * 10**6


def samples(cohort: Cohort) -> Finding:
    needed, count = cohort.plan.min_samples, cohort.new.requests
    if not needed:
        return cohort.not_judged("samples", "This rollout waits for no requests.")
    if not cohort.updated:
        return cohort.not_judged("samples", f"No {cohort.target} device has switched yet.")
    if count < needed and cohort.is_vouched:
        why = "The devices' own labelled samples vouch for it, so it waits for no requests."
        return cohort.not_judged("samples", why)
    if count < needed:
        sentence = f"Waiting for requests on {cohort.target}: {count} of {needed}."
        return Finding("samples", cohort.target, "wait", sentence, count, needed, count)
    return Finding(
        "samples",
        cohort.target,
        "pass",
        f"It had {count} requests on {cohort.target}.",
        count,
        needed,
        count,
    )


def errors(cohort: Cohort, rise: float) -> Finding:
    if not (new := cohort.new).requests:
        return cohort.not_judged("errors", f"It has had no request on {cohort.target}.")
    pairs = cohort.pairs(lambda stats: stats.requests)
    expected = sum(after.requests * _error_rate(before) for before, after in pairs)
    own = expected / max(sum(after.requests for _, after in pairs), 1)
    before = max(
        own,
        _error_rate(
            Stats(
                requests=sum(it.old.requests for it in cohort.controls),
                errors=sum(it.old.errors for it in cohort.controls),
            )
        ),
    )
    usual = 1.5 * before + rise / 10
    outcome = weigh(new.errors, new.requests, usual, usual + max(rise, usual))
    rate = new.errors / new.requests
    sentence = (
        f"On {cohort.target} it failed {rate:.1%} of {new.requests} requests, "
        f"against {before:.1%} before."
    )
    return Finding(
        "errors",
        cohort.target,
        outcome,
        verdict(sentence, outcome),
        rate,
        usual + rise / 2,
        new.requests,
    )


def latency(cohort: Cohort, limit: float) -> Finding:
    """Judges latency at p95 and at the median, as a few slow minutes in the past can hide a p95."""
    what = "time for a token" if (writes := generation.writes(cohort)) else "latency"
    findings = [_latency_at(cohort, limit, share, what) for share in SLOW_SHARES]
    if writes:  # Only the median, as the longest waits are those of the longest prompts.
        waits = generation.by_first_token(cohort)
        findings += [_latency_at(waits, limit, 0.5, "time to the first token", FIRST_SLACK_MS)]
    worst = max(filter(None, findings), key=lambda it: OUTCOMES.index(it.outcome), default=None)
    return worst or cohort.lacking("latency", "timings", _is_timed)


def _latency_at(
    cohort: Cohort, limit: float, share: float, what: str, slack_ms: float = LATENCY_SLACK_MS
) -> Finding | None:
    """Counts the requests that took over `limit` times the old percentile."""
    at_share = partial(_percentile, share)
    if not (compared := _with_old(cohort, at_share)):
        return None
    median = partial(_percentile, 0.5)
    trend = max(1, cohort.trend(_is_timed, lambda past, old: median(old) / median(past)) or 1)
    slow = trials = 0.0
    for old_ms, new in compared:
        bound = bucket_of(max(limit * trend * old_ms, old_ms + slack_ms))
        timed = sum(new.model_latency.values())
        worth = min(timed, WORTH_OF_A_REPORT * new.periods)
        slow += worth * sum(n for at, n in new.model_latency.items() if at > bound) / timed
        trials += worth
    outcome = weigh(slow, trials, *SLOW_SHARES[share])
    old_ms = statistics.median(ms for ms, _ in compared)
    new_ms = statistics.median(at_share(new) for _, new in compared)
    sentence = verdict(
        f"On {cohort.target} its p{share * 100:.0f} {what} is {new_ms:.3g} ms, against "
        f"{old_ms:.3g} ms before; {limit:g} times is allowed.",
        outcome,
    )
    ratio = new_ms / old_ms / trend
    return Finding("latency", cohort.target, outcome, sentence, ratio, limit, cohort.new.requests)


def memory(cohort: Cohort, limit: float) -> Finding:
    if cohort.target in cohort.release.timed and cohort.updated:
        alike = [it for it in cohort.members if it.was_on in (None, cohort.target)]
        if not (cohort := replace(cohort, members=alike)).updated:
            why = f"A timing chose {cohort.target}, so there is no like figure from before."
            return cohort.not_judged("memory", why)
    if not (pairs := cohort.pairs(lambda stats: stats.memory_bytes)):
        return cohort.lacking("memory", "figures of memory", lambda stats: stats.memory_bytes)
    old, new = (
        statistics.median(it.memory_bytes for it in side) for side in zip(*pairs, strict=True)
    )
    failed = new > max(limit * old, old + MEMORY_SLACK_BYTES)
    sentence = (
        f"On {cohort.target} it uses {new / 1e6:.0f} MB, against {old / 1e6:.0f} MB before; "
        f"{limit:g} times is allowed."
    )
    return Finding(
        "memory",
        cohort.target,
        "fail" if failed else "pass",
        sentence,
        new / old,
        limit,
        len(pairs),
    )


def _with_old(cohort: Cohort, measure: Callable[[Stats], float]) -> list[tuple[float, Stats]]:
    others = [measure(it.before) for it in cohort.members if _is_timed(it.before)]
    if not others:
        return []
    usual = UNLIKE_SITES * statistics.median(others)
    return [
        (measure(it.before) if _is_timed(it.before) else usual, it.new)
        for it in cohort.updated
        if sum(it.new.model_latency.values())
    ]


def _error_rate(stats: Stats) -> float:
    return stats.errors / stats.requests if stats.requests else 0


def _is_timed(stats: Stats) -> bool:
    return sum(stats.model_latency.values()) >= MIN_TIMED


def _percentile(share: float, stats: Stats) -> float:
    return percentile(stats.model_latency, share) or 0.0
