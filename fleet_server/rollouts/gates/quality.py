"""Gates on what the new release says."""

import math
import statistics
from collections.abc import Callable

from fleet_server.monitoring.stats import Stats, mean_bin
from fleet_server.rollouts.gates.cohort import Cohort, verdict, weigh
from fleet_server.rollouts.plan import OUTCOMES, Finding, Outcome

WORTH_OF_A_REPORT = 10  # Frames from one minute are much alike.
STANDARD_ERRORS = 3.0
FEWEST_LABELS = 20
COLLAPSED = 0.002  # The share that a collapsed model leaves for all other classes.
RAREST_THAT_COUNTS = 0.03


def predictions(cohort: Cohort) -> Finding | None:
    """A class that takes a much larger share, or all other classes vanishing.

    The second matters where one class is usual, as on a line where most parts are good.
    """
    limit, pairs = cohort.plan.gates.predictions, cohort.pairs(_has_classes)
    if limit is None or not pairs:
        return None
    shift, outcome = _compare(cohort, pairs, limit, _largest_gain)
    collapse = _collapse(pairs)
    outcome = max(outcome, collapse, key=OUTCOMES.index)
    before, after = sorted(pairs, key=lambda pair: _largest_gain(*pair))[len(pairs) // 2]
    index = max(after.classes, key=lambda it: _share(after, it) - _share(before, it))
    sentence = (
        f"On {cohort.target} class {index} is {_share(after, index):.0%} of its answers, "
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


def confidence(cohort: Cohort) -> Finding | None:
    limit, pairs = cohort.plan.gates.confidence, cohort.pairs(_has_classes)
    if limit is None or not pairs:
        return None
    fall, outcome = _compare(
        cohort, pairs, limit, lambda before, after: _sureness(before) - _sureness(after)
    )
    before, after = (statistics.median(map(_sureness, side)) for side in zip(*pairs, strict=True))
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


def accuracy(cohort: Cohort) -> Finding | None:
    limit, new, target = cohort.plan.gates.accuracy, cohort.new, cohort.target
    if cohort.updated and new.labelled < (needed := cohort.plan.min_labels):
        sentence = f"Waiting for true labels on {target}: {new.labelled} of {needed}."
        return Finding("accuracy", target, "wait", sentence, None, limit, new.labelled)
    pairs = cohort.pairs(lambda stats: stats.labelled >= FEWEST_LABELS)
    if limit is None or not pairs:
        return None
    count, earlier = (
        sum(it.labelled for it in side) for side in reversed(list(zip(*pairs, strict=True)))
    )
    before = sum(after.labelled * old.correct / old.labelled for old, after in pairs) / count
    now = sum(after.correct for _, after in pairs) / count
    trend = cohort.trend(
        lambda it: it.labelled >= FEWEST_LABELS,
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


def _compare(
    cohort: Cohort,
    pairs: list[tuple[Stats, Stats]],
    limit: float,
    change: Callable[[Stats, Stats], float],
) -> tuple[float, Outcome]:
    """The median device's change in a share, beyond that of the devices left alone."""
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


def _sureness(stats: Stats) -> float:
    return (mean_bin(stats.confidence) + 0.5) / 10
