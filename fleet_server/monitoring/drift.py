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
    found = []
    ours, theirs = ({**it.looks, "confidence": it.confidence} for it in (baseline, seen))
    for name, (lower, higher) in _WORDS.items():
        a, b = ours.get(name, {}), theirs.get(name, {})
        if sum(a.values()) and sum(b.values()):
            shift = _largest_gap(a, b)
            if abs(shift) > LEAST_SHIFT + _chance(sum(a.values()), sum(b.values())):
                found.append(f"{lower if shift > 0 else higher} (a shift of {abs(shift):.2f}).")
    if baseline.summarised and seen.summarised and baseline.classes:
        for index, count in seen.classes.items():
            now, usual = (
                count / seen.summarised,
                baseline.classes.get(index, 0) / baseline.summarised,
            )
            if now - usual > LEAST_CLASS_SHIFT + _chance(baseline.summarised, seen.summarised) / 2:
                found.append(f"Class {index} is {now:.0%} of its answers, against {usual:.0%}.")
    return found


def _chance(first: int, second: int) -> float:
    return _KOLMOGOROV * math.sqrt(1 / first + 1 / second)


def _largest_gap(a: Mapping[int, int], b: Mapping[int, int]) -> float:
    """The Kolmogorov-Smirnov distance, positive where `b` lies lower."""
    totals = sum(a.values()), sum(b.values())
    steps = (b.get(at, 0) / totals[1] - a.get(at, 0) / totals[0] for at in sorted({*a, *b}))
    return max(accumulate(steps), key=abs)
