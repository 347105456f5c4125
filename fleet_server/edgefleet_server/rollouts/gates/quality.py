"""Gates on what the new release says."""

import math
import statistics
from collections.abc import Callable

from edgefleet_ota.comparison import FLOOR
from edgefleet_server.domain.plan import OUTCOMES, Finding, Outcome
from edgefleet_server.domain.stats import Stats, mean_bin
from edgefleet_server.rollouts.gates.cohort import Cohort, verdict, weigh

WORTH_OF_A_REPORT = 10  # Frames from one minute are much alike.
STANDARD_ERRORS = 3.0
MIN_LABELS = 20
COLLAPSED = 0.002  # The share that a collapsed model leaves for all other classes.
RAREST_THAT_COUNTS = 0.03
MIN_SCANS = 3
USUAL_DEVIATIONS = 2
FEW = 0.01  # Detections a frame. It keeps the ratio of two empty scenes at 1.


def predictions(cohort: Cohort, limit: float) -> Finding:
    """Looks for a class that takes a much larger share, or for all other classes vanishing.

    The second matters where one class is usual, as on a line where most parts are good.
    """
    if not (pairs := cohort.pairs(_has_classes)):
        return _without_classes(cohort, "predictions")
    shift, outcome = _compare(cohort, pairs, limit, _largest_gain)
    collapse = _collapse(pairs)
    outcome = max(outcome, collapse, key=OUTCOMES.index)
    before, after = sorted(pairs, key=lambda pair: _largest_gain(*pair))[len(pairs) // 2]
    index = max(after.classes, key=lambda it: _share(after, it) - _share(before, it))
    labels = cohort.release.labels
    name = repr(labels[index][:60]) if index < len(labels) else f"class {index}"
    sentence = (
        f"On {cohort.target} {name} is {_share(after, index):.0%} of its answers, "
        f"against {_share(before, index):.0%} before."
    )
    return Finding(
        "predictions",
        cohort.target,
        outcome,
        verdict(sentence, outcome),
        shift,
        limit,
        cohort.new.summarised,
    )


def confidence(cohort: Cohort, limit: float) -> Finding:
    """Judges a fall in confidence, beyond the fall that the user's own samples showed."""
    if not (pairs := cohort.pairs(_has_classes)):
        return _without_classes(cohort, "confidence")
    limit += max(0, cohort.comparison.confidence_fall) if cohort.comparison else 0
    fall, outcome = _compare(
        cohort,
        pairs,
        limit,
        lambda before, after: _mean_confidence(before) - _mean_confidence(after),
    )
    before, after = (
        statistics.median(map(_mean_confidence, side)) for side in zip(*pairs, strict=True)
    )
    sentence = (
        f"On {cohort.target} its mean confidence is {after:.2f}, against {before:.2f} before."
    )
    return Finding(
        "confidence",
        cohort.target,
        outcome,
        verdict(sentence, outcome),
        fall,
        limit,
        cohort.new.summarised,
    )


def detections(cohort: Cohort, limit: float) -> Finding:
    """Judges detections per frame, beyond the change that the user's own samples showed.

    A scene empties and fills by itself. So a change fails only if it lies outside what the old
    release's own reports varied by. A release that has found nothing yet is waited for.
    """
    if not (pairs := cohort.pairs(_finds_things)):
        if any(it.before.found for it in cohort.updated):
            return cohort.lacking("detections", "counts of detections", lambda it: it.found)
        return cohort.not_judged(
            "detections", "There are no detections from before to compare with."
        )
    if not (pairs := [(before, after) for before, after in pairs if before.found]):
        return cohort.not_judged("detections", "The old release had found nothing.")
    before, after = sorted(pairs, key=lambda it: _rate(it[1]) / _rate(it[0]))[len(pairs) // 2]
    trend = cohort.trend(_finds_things, lambda a, b: (_rate(b) + FEW) / (_rate(a) + FEW))
    expected = cohort.comparison.detections_factor if cohort.comparison else 1
    usual = [_rate(before) * it for it in (1, expected, expected * (trend or 1))]
    rate, (low, high) = _rate(after), (min(usual), max(usual))
    spread = math.sqrt(max(0, before.found_squared / before.scans - _rate(before) ** 2))
    beyond = max(low - rate, rate - high) > USUAL_DEVIATIONS * spread * expected
    outside = beyond and not low / limit <= rate <= high * limit
    outcome: Outcome = "pass" if rate and not outside else "wait"
    # If it agreed in its shadow, only the devices left alone can show that the scene is the same.
    agreed = [it.compared.agreement.mean for it in cohort.updated if it.compared and it.is_compared]
    is_telling = before.scans >= MIN_SCANS and (trend or max(agreed, default=0) < FLOOR)
    if outside and is_telling and after.scans >= MIN_SCANS:
        outcome = "fail"
    elif outside and rate and not is_telling:
        outcome = "not judged"  # No later report could tell more.
    elif outcome == "wait" and not cohort.min_samples:
        outcome = "not judged"
    sentence = (
        f"On {cohort.target} it makes {rate:.3g} detections an input, "
        f"against {_rate(before):.3g} before."
    )
    factor = max(rate / _rate(before), _rate(before) / rate) if rate else None
    return Finding(
        "detections", cohort.target, outcome, verdict(sentence, outcome), factor, limit, after.scans
    )


def too_few_labels(cohort: Cohort) -> Finding | None:
    needed, target = cohort.plan.min_labels, cohort.target
    count = cohort.new.labelled + sum(it.tally.samples for it in cohort.passed_tests)
    if not cohort.updated or count >= needed:
        return None
    sentence = f"Waiting for true labels on {target}: {count} of {needed}."
    return Finding("accuracy", target, "wait", sentence, None, cohort.plan.gates.accuracy, count)


def accuracy(cohort: Cohort, limit: float) -> Finding:
    """Judges accuracy on posted labels. Their absence is no fault of the release."""
    target = cohort.target
    if not (pairs := cohort.pairs(lambda stats: stats.labelled >= MIN_LABELS)):
        why = f"No device has {MIN_LABELS} posted labels for both releases."
        return cohort.not_judged("accuracy", why)
    count, earlier = (
        sum(it.labelled for it in side) for side in reversed(list(zip(*pairs, strict=True)))
    )
    before = sum(after.labelled * old.correct / old.labelled for old, after in pairs) / count
    now = sum(after.correct for _, after in pairs) / count
    trend = cohort.trend(
        lambda it: it.labelled >= MIN_LABELS,
        lambda a, b: a.correct / a.labelled - b.correct / b.labelled,
    )
    fall, middle = before - now - max(0, trend or 0), min(max((before + now) / 2, 0.02), 0.98)
    noise = math.sqrt(middle * (1 - middle) * (1 / count + 1 / earlier))
    sentence = (
        f"On {target} it got {now:.1%} of {count} labelled inputs right, "
        f"against {before:.1%} before."
    )
    return Finding(
        "accuracy",
        target,
        "fail" if fall > limit + STANDARD_ERRORS * noise else "pass",
        sentence,
        fall,
        limit,
        count,
    )


def _without_classes(cohort: Cohort, gate: str) -> Finding:
    """Answers for a gate that has no classes to compare, as for a detector in an empty scene."""
    if cohort.plan.gates.detections and cohort.pairs(_finds_things):
        found = detections(cohort, cohort.plan.gates.detections)
        if found.outcome in ("wait", "fail"):
            return Finding(gate, cohort.target, found.outcome, found.sentence)
        return cohort.not_judged(gate, "Too little was found to compare.")
    return cohort.lacking(gate, "classes", _has_classes)


def _finds_things(stats: Stats) -> bool:
    return bool(stats.scans)


def _rate(stats: Stats) -> float:
    return stats.found / stats.scans


def _compare(
    cohort: Cohort,
    pairs: list[tuple[Stats, Stats]],
    limit: float,
    change: Callable[[Stats, Stats], float],
) -> tuple[float, Outcome]:
    """Judges the median device's change in a share, beyond that of the devices left alone."""
    value = statistics.median(change(*pair) for pair in pairs) - max(
        0, cohort.trend(_has_classes, change) or 0
    )
    noise = 0.5 * math.sqrt(sum(1 / sum(map(_worth, side)) for side in zip(*pairs, strict=True)))
    return (
        value,
        "fail"
        if value > limit + STANDARD_ERRORS * noise
        else "wait"
        if value > limit + noise
        else "pass",
    )


def _collapse(pairs: list[tuple[Stats, Stats]]) -> Outcome:
    others = trials = expected = 0.0
    for before, after in pairs:
        top = max(after.classes, key=lambda it: after.classes[it])
        others += _worth(after) * (1 - _share(after, top))
        expected += _worth(after) * (1 - _share(before, top))
        trials += _worth(after)
    usual = expected / trials / 2  # Halved, because a site's mix of classes wanders.
    if 2 * usual < RAREST_THAT_COUNTS or others / trials > 2 * COLLAPSED:
        return "pass"
    outcome = weigh(trials - others, trials, 1 - usual, 1 - COLLAPSED)
    return "pass" if outcome == "wait" and expected < 3 else outcome


def _has_classes(stats: Stats) -> bool:
    return bool(stats.classes and stats.summarised and stats.periods)


def _worth(stats: Stats) -> int:
    return min(stats.summarised, WORTH_OF_A_REPORT * stats.periods)


def _share(stats: Stats, index: int) -> float:
    return stats.classes.get(index, 0) / stats.summarised


def _largest_gain(before: Stats, after: Stats) -> float:
    return max(_share(after, index) - _share(before, index) for index in after.classes)


def _mean_confidence(stats: Stats) -> float:
    return (mean_bin(stats.confidence) + 0.5) / 10
