"""COCO's mean average precision, for any measure of overlap.

Each picture is matched once, so that leaving pictures out for an interval costs little.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.metrics import Z95
from edgefleet_builder.metrics.boxes import JACKKNIFE_GROUPS, T95

THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Matches:
    """One picture's detections, best first, against its true objects."""

    scores: NDArray[Any]
    classes: NDArray[Any]
    outcomes: NDArray[np.int8]  # By detection and threshold: 1 is right, 0 wrong, -1 not counted.
    wanted: NDArray[Any]  # The class of each true object that counts.


def match_picture(
    found: NDArray[Any], true: NDArray[Any], overlaps: NDArray[Any], ignored: NDArray[np.bool_]
) -> Matches:
    """Rows have a score, or 1 for a crowd, in their fifth column, and a class in their sixth.

    `overlaps` has a row for each of `found`. To find or to miss what is `ignored` does not count.
    A crowd may be found many times.
    """
    overlaps = overlaps * (found[:, 5, None] == true[:, 5])
    outcomes = np.zeros((len(found), len(THRESHOLDS)), np.int8)
    free, each = np.ones((len(THRESHOLDS), len(true)), bool), np.arange(len(THRESHOLDS))
    for row in np.flatnonzero((overlaps >= THRESHOLDS[0]).any(axis=1)):
        worth = (overlaps[row] + 2 * ~ignored) * (free & (overlaps[row] >= THRESHOLDS[:, None]))
        best = len(true) - 1 - worth[:, ::-1].argmax(axis=1)
        is_match = worth[each, best] > 0
        outcomes[row] = is_match * np.where(ignored[best], -1, 1)
        free[each, best] &= ~is_match | (true[best, 4] > 0)
    return Matches(found[:, 4], found[:, 5], outcomes, true[~ignored, 5])


def mean_precision(pictures: Sequence[Matches]) -> float:
    """In points, over the thresholds and over the classes that occur."""
    scores, classes, outcomes, wanted = (
        np.concatenate([getattr(it, name) for it in pictures])
        for name in ("scores", "classes", "outcomes", "wanted")
    )
    order = np.argsort(-scores, kind="stable")
    classes, outcomes = classes[order], outcomes[order]
    each = [
        _average_precision(column[column >= 0], count)
        for index, count in zip(*np.unique(wanted, return_counts=True), strict=True)
        for column in outcomes[classes == index].T
    ]
    return 100 * float(np.mean(each)) if each else 0.0


def jackknife_margin(was: Sequence[Matches], now: Sequence[Matches]) -> float:
    """Estimates the 95% margin of the drop, by leaving out each tenth of the pictures in turn."""
    groups = min(JACKKNIFE_GROUPS, len(was))
    if groups < 2:
        return 100.0
    drops = []
    for group in range(groups):
        before, after = (
            [it for at, it in enumerate(side) if at % groups != group] for side in (was, now)
        )
        drops.append(mean_precision(before) - mean_precision(after))
    return Z95 * T95 * float(np.std(drops)) * math.sqrt(groups - 1)


def _average_precision(is_right: NDArray[np.int8], wanted: int) -> float:
    right = is_right.cumsum()
    precision = np.append(right / np.arange(1, len(right) + 1), 0)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    return float(best_from_here[np.searchsorted(right / wanted, RECALLS)].mean())
