"""The metric of semantic segmentation: mIoU or, without labels, the F1 of the source's pixels.

An observation has a row for each run of one class in the upright original: where it starts, and
the class. A last row holds the picture's height and width.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.data.true_masks import true_classes
from edgefleet_builder.data.truths import Truths
from edgefleet_builder.metrics import Z95, Observation, Pairs, Score, agreement_score
from edgefleet_builder.spec import Budget
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import OutputSpec
from edgefleet_targets.tasks.segmentation.runs import NO_CLASS, ClassRuns
from edgefleet_targets.tasks.segmentation.semantic import Semantic, class_runs
from edgefleet_targets.tensors import Tensors

TRACED_SIDE = 40  # In cells.
POINTS_PER_ERROR = 0.5

Counts = NDArray[np.float64]  # For each class: the pixels in both of two maps, and in each.


class Pixels:
    def __init__(self, output: OutputSpec, budget: Budget, truths: Truths) -> None:
        self._task, self._truths = Semantic(output, ()), truths
        self._background = [it for it in [self._task.options["background"]] if it >= 0]
        self.labelled = truths.shapes is not None
        self.name = "mIoU" if self.labelled else "pixel F1"
        self.budget = budget.max_drop if self.labelled else 100 * (1 - budget.min_agreement)

    def observe(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        runs = class_runs(self._task.scores(outputs), geometry)
        rows = np.column_stack([runs.starts[:-1], runs.classes])
        return np.vstack([rows, runs.size]).astype(np.int32)

    def trace(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        """Returns the probabilities in a coarse grid of cells, or only their classes."""
        scores = self._task.scores(outputs)
        high, wide = scores.best.shape
        rows, columns = (np.arange(0, it, -(-it // TRACED_SIDE)) for it in (high, wide))
        cells = (rows[:, None] * wide + columns).ravel()
        if scores.count is None:
            return np.asarray(scores.best.ravel()[cells])
        return scores.probabilities(cells).astype(np.float16)

    def error(self, pairs: Pairs) -> float:
        """Returns the squared change of the probabilities, over the area that is found."""
        moved = weight = 0.0
        for source, artifact in pairs:
            if source.ndim == 1:
                moved += float((source != artifact).sum())
                weight += float(np.isin(source, self._background, invert=True).sum())
            else:
                before = source.astype(np.float32)
                moved += float(np.square(before - artifact).sum())
                weight += float(np.delete(before, self._background, axis=1).sum())
        return 100 * moved / max(weight, 1)

    def forecast(self, pairs: Pairs) -> float:
        if self.labelled:
            return POINTS_PER_ERROR * self.error(pairs)
        best = ([it.argmax(axis=1) if it.ndim > 1 else it for it in pair] for pair in pairs)
        return self._agreement([_counts(a, b, np.ones(len(a))) for a, b in best]).drop

    def score(self, pairs: Pairs) -> Score:
        between, before, after = [], [], []
        for index, pair in enumerate(pairs):
            source, artifact = map(_runs, pair)
            between.append(overlaid(source, artifact))
            if self.labelled:
                truth = true_classes(self._truths, index, source.size)
                before.append(overlaid(truth, source))
                after.append(overlaid(truth, artifact))
        agreement = self._agreement(between)
        if not self.labelled:
            return agreement
        (reference, without), (score, also_without) = map(mean_iou, (before, after))
        drops, drop = without - also_without, reference - score
        margin = Z95 * float(drops.std()) * math.sqrt(len(drops) - 1)  # The jackknife's.
        return Score(score, reference, agreement.score, (drop - margin, drop + margin))

    def _agreement(self, pictures: Sequence[Counts]) -> Score:
        """If neither model finds anything, that is no evidence, and the interval shows it."""
        counts = _stacked(pictures)
        counts[:, :, [it for it in self._background if it < counts.shape[2]]] = 0
        matched, found = 2 * counts[:, 0].sum(axis=1), counts[:, 1:].sum(axis=(1, 2))
        if not found.any():
            return Score(0.0, 0.0, 0.0, (0.0, 100.0))
        f1 = matched.sum() / found.sum()
        return agreement_score(f1 + (matched - f1 * found) / found.mean())  # Each picture's part.


def overlaid(first: ClassRuns, second: ClassRuns) -> Counts:
    """Pixels that have no class in the first do not count. In the second, they are misses."""
    starts = np.union1d(first.starts, second.starts)
    a, b = (
        it.classes[np.searchsorted(it.starts, starts[:-1], "right") - 1] for it in (first, second)
    )
    return _counts(a, b, np.diff(starts) * (a != NO_CLASS))


def mean_iou(pictures: Sequence[Counts]) -> tuple[float, NDArray[np.float64]]:
    """The mean IoU of the classes that the truth has, and the same without each picture in turn.

    A class that only a model gives would count as 0, however few pixels it has.
    """
    counts = _stacked(pictures)
    whole = counts.sum(axis=0)
    both, true, found = np.concatenate([whole[None], whole - counts]).transpose(1, 0, 2)
    each = both / np.maximum(true + found - both, 1)
    means = 100 * each.sum(axis=1) / np.maximum((true > 0).sum(axis=1), 1)
    return float(means[0]), means[1:]


def _counts(a: NDArray[Any], b: NDArray[Any], pixels: NDArray[Any]) -> Counts:
    a, b = a.astype(np.int64) + 1, b.astype(np.int64) + 1
    length = max(a.max(), b.max()) + 1
    sums = ((a, pixels * (a == b)), (a, pixels), (b, pixels))
    return np.array([np.bincount(classes, weights, length)[1:] for classes, weights in sums])


def _stacked(pictures: Sequence[Counts]) -> NDArray[np.float64]:
    counts = np.zeros((len(pictures), 3, max(it.shape[1] for it in pictures)))
    for row, found in zip(counts, pictures, strict=True):
        row[:, : found.shape[1]] = found
    return counts


def _runs(seen: Observation) -> ClassRuns:
    (height, width), rows = seen[-1].tolist(), seen[:-1].astype(np.int64)
    return ClassRuns(np.append(rows[:, 0], height * width), rows[:, 1], (height, width))
