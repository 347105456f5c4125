"""Whether a device's inputs or predictions have moved away from the release's own samples. No I/O.

Drift says that the world changed, not that the model broke. So it alerts and never rolls back.
"""

import math
from collections.abc import Mapping
from itertools import accumulate

from fleet_server.monitoring.stats import Stats

WINDOW = 50  # Requests that are judged together.
LEAST_SHIFT = 0.15  # Of a distribution, beyond what chance explains.
LEAST_CLASS_SHIFT = 0.4  # A site's own mix of classes is seldom that of the samples.
_KOLMOGOROV = 1.95  # Passed by chance once in a thousand.
_WORDS = {
    "brightness": ("Its pictures are darker", "Its pictures are brighter"),
    "contrast": ("Its pictures have less contrast", "Its pictures have more contrast"),
    "sharpness": ("Its pictures are more blurred", "Its pictures are sharper or noisier"),
    "confidence": ("The model is less sure", "The model is surer"),
}


def find_drift(baseline: Stats, seen: Stats) -> list[str]:
    """A sentence for each thing that has moved."""
    found = [
        f"{_WORDS[name][shift < 0]} (a shift of {abs(shift):.2f})."
        for name, (shift, limit) in shifts(baseline, seen).items()
        if abs(shift) > limit
    ]
    if baseline.summarised and seen.summarised and baseline.classes:
        for index, count in seen.classes.items():
            now, usual = (
                count / seen.summarised,
                baseline.classes.get(index, 0) / baseline.summarised,
            )
            if now - usual > LEAST_CLASS_SHIFT + _chance(baseline.summarised, seen.summarised) / 2:
                found.append(f"Class {index} is {now:.0%} of its answers, against {usual:.0%}.")
    return found


def shifts(baseline: Stats, seen: Stats) -> dict[str, tuple[float, float]]:
    """For each look and for confidence: how far it has moved, and how far it may."""
    ours, theirs = ({**it.looks, "confidence": it.confidence} for it in (baseline, seen))
    pairs = {name: (ours.get(name, {}), theirs.get(name, {})) for name in _WORDS}
    return {
        name: (_largest_gap(a, b), LEAST_SHIFT + _chance(sum(a.values()), sum(b.values())))
        for name, (a, b) in pairs.items()
        if sum(a.values()) and sum(b.values())
    }


def _chance(first: int, second: int) -> float:
    return _KOLMOGOROV * math.sqrt(1 / first + 1 / second)


def _largest_gap(a: Mapping[int, int], b: Mapping[int, int]) -> float:
    """The Kolmogorov-Smirnov distance, positive where `b` lies lower."""
    totals = sum(a.values()), sum(b.values())
    steps = (b.get(at, 0) / totals[1] - a.get(at, 0) / totals[0] for at in sorted({*a, *b}))
    return max(accumulate(steps), key=abs)
