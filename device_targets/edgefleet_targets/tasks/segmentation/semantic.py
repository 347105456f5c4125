"""Semantic segmentation: one mask for each class that occurs, the largest first.

The background comes last, and does not count as something that was found.
"""

from collections.abc import Callable, Hashable
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from edgefleet_common.errors import ModelError
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import Mask, Prediction, Predictions, Signals, label_of, masks
from edgefleet_targets.tasks.segmentation import Segmentation
from edgefleet_targets.tasks.segmentation.pixel_scores import PixelScores
from edgefleet_targets.tasks.segmentation.runs import ClassRuns, Span, upscale
from edgefleet_targets.tensors import Tensors

SCORED_CELLS = 48  # Of each class.
LEAST_WEIGHT = 0.005  # Of the picture, so that a speck may come and go.


class _Overlap(NamedTuple):
    """Areas outside the background, as shares of the picture."""

    old: float
    new: float
    same: float


class Semantic(Segmentation):
    columns = ("Label", "Score", "Area")

    @property
    def has_boxes(self) -> bool:
        return False

    @property
    def detail(self) -> str:
        return "a mask for each class"

    def decode(self, outputs: Tensors, geometry: Geometry | None) -> list[Prediction]:
        scores = self.scores(outputs)
        return self.listed(class_runs(scores, geometry), lambda it: _sureness(scores, it))

    def scores(self, outputs: Tensors) -> PixelScores:
        name, first = next(iter(outputs.items()))
        scores = PixelScores(name, first, self.spec.decoder or "nchw", logits=self.spec.softmax)
        if self.labels and scores.count not in (None, len(self.labels)):
            raise ModelError(
                f"The model gave {scores.count} classes for {len(self.labels)} labels."
            )
        return scores

    def listed(self, runs: ClassRuns, score: Callable[[int], float]) -> list[Prediction]:
        found = [
            Prediction(it, label_of(it, self.labels), score(it), mask=runs.mask(it))
            for it in runs.by_area()
        ]
        return sorted(found, key=lambda it: self._is_background(it))

    def distance(self, expected: Predictions, got: Predictions) -> float:
        """The share of the area outside the background that has changed its class."""
        old, new, same = self._overlap(expected, got, lambda it: (it.index, it.label))
        return (max(old, new) - same) / max(old, new, LEAST_WEIGHT)

    def agreement(self, old: Predictions, new: Predictions) -> float | None:
        """The F1 of the pixels outside the background."""
        before, after, same = self._overlap(old, new, lambda it: it.label)
        return 2 * same / (before + after) if before + after else None

    def rightness(self, truth: Predictions, answer: Predictions) -> float | None:
        """At most the mean F1 of the true classes, so that the loss of a small one shows."""
        true, got = (
            [replace(it, mask=mask) for it, mask in side] for side in _alike(truth, answer)
        )
        whole = self.agreement(true, got)
        each = (
            self.agreement(*([it for it in side if it.label == name] for side in (true, got)))
            for name in {it.label for it in true if it.mask and masks.area(it.mask)}
        )
        shares = [it for it in each if it is not None]
        return min(whole, fmean(shares)) if whole and shares else whole

    def paired_labels(self, old: Predictions, new: Predictions) -> list[tuple[str, str]]:
        """Pairs the classes that cover mostly the same pixels."""
        before, after = _alike(old, new)
        return [
            (a.label, b.label)
            for a, first in before
            for b, second in after
            if 3 * masks.shared_area(first, second) > masks.area(first) + masks.area(second)
        ]

    def signals(self, answer: Predictions) -> Signals:
        """The largest class but for the background, and how many such classes there are."""
        found = [it for it in answer if not self._is_background(it)]
        return Signals((found[0].index, found[0].score) if found else None, len(found))

    def cells(self, prediction: Prediction) -> tuple[str, ...]:
        mask = prediction.mask
        return *super().cells(prediction), f"{_share(mask):.1%}" if mask else ""

    def _is_background(self, prediction: Prediction) -> bool:
        """By name, because an earlier release may have had it in another place."""
        number = self.options["background"]
        return bool(number >= 0 and prediction.label == label_of(number, self.labels))

    def _overlap(
        self, old: Predictions, new: Predictions, key: Callable[[Prediction], Hashable]
    ) -> _Overlap:
        before, after = sides = list[dict[Hashable, Mask]]([{}, {}])
        for side, found in zip(sides, _alike(old, new), strict=True):
            for it, mask in found:
                if not self._is_background(it):  # Two classes may have one name.
                    side[key(it)] = masks.union([side[key(it)], mask]) if key(it) in side else mask
        same = sum(
            masks.shared_area(mask, after[name]) / (mask.size[0] * mask.size[1])
            for name, mask in before.items()
            if name in after
        )
        return _Overlap(sum(map(_share, before.values())), sum(map(_share, after.values())), same)


def class_runs(scores: PixelScores, geometry: Geometry | None) -> ClassRuns:
    if geometry is None:
        raise ModelError("A segmentation model needs a picture as its input.")
    y, x = map(Span.seen, (geometry.y, geometry.x), scores.best.shape)
    return upscale(scores.grid, y, x, (geometry.y.source, geometry.x.source))


def _sureness(scores: PixelScores, number: int) -> float:
    """A class's mean probability where it wins, from cells all over it."""
    if scores.count is None:
        return 1.0
    cells = (scores.best.ravel() == number).nonzero()[0]
    picks = cells[:: -(-len(cells) // SCORED_CELLS)]
    return round(float(scores.probabilities(picks)[:, number].mean()), 4)


def _share(mask: Mask) -> float:
    return masks.area(mask) / (mask.size[0] * mask.size[1])


def _alike(*answers: Predictions) -> list[list[tuple[Prediction, Mask]]]:
    """Each prediction with its mask, at the least size of any. A stored answer is coarser."""
    size = masks.least_size([it.mask for found in answers for it in found if it.mask])
    return [[(it, masks.resized(it.mask, size)) for it in found if it.mask] for found in answers]
