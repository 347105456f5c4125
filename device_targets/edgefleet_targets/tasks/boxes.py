"""Arithmetic on boxes, which are rows of x1, y1, x2, y2."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

MAX_COMPARED_AT_ONCE = 400


def from_centres(centres: Floats, sizes: Floats) -> Floats:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)


def overlaps(a: Floats, b: Floats) -> Floats:
    """Intersection over union, for each box of `a` with each box of `b`."""
    width = np.minimum(a[:, 2, None], b[:, 2]) - np.maximum(a[:, 0, None], b[:, 0])
    height = np.minimum(a[:, 3, None], b[:, 3]) - np.maximum(a[:, 1, None], b[:, 1])
    shared = np.maximum(width, 0) * np.maximum(height, 0)
    ratio: Floats = shared / np.maximum(_areas(a)[:, None] + _areas(b) - shared, 1e-9)
    return ratio


def suppress(boxes: Floats, classes: NDArray[Any], threshold: float, limit: int) -> list[int]:
    """Non-maximum suppression within each class. The boxes come best first."""
    if len(boxes) <= MAX_COMPARED_AT_ONCE:
        return _suppress_few(boxes, classes, threshold)[:limit]
    alive = np.ones(len(boxes), bool)
    kept: list[int] = []
    while len(kept) < limit and alive.any():
        best = int(alive.argmax())
        kept.append(best)
        rivals = np.flatnonzero(alive & (classes == classes[best]))
        alive[rivals] = overlaps(boxes[best, None], boxes[rivals])[0] <= threshold
        alive[best] = False
    return kept


def match(similarity: Floats, least: float) -> list[tuple[int, int]]:
    """Pairs each row in turn with the most similar column that is still free."""
    free = similarity.copy()
    pairs = []
    for row in range(len(free) if free.size else 0):
        column = int(free[row].argmax())
        if free[row, column] >= least:
            pairs.append((row, column))
            free[:, column] = -1
    return pairs


def _suppress_few(boxes: Floats, classes: NDArray[Any], threshold: float) -> list[int]:
    """One table of all overlaps costs less than a call to NumPy for each box."""
    beats = (overlaps(boxes, boxes) > threshold) & (classes[:, None] == classes)
    beaten, kept = np.zeros(len(boxes), bool), []
    for index in range(len(boxes)):
        if not beaten[index]:
            kept.append(index)
            beaten |= beats[index]
    return kept


def _areas(boxes: Floats) -> Floats:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
