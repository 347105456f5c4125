"""The metrics of boxes with points: poses and oriented boxes.

With labels each is an mAP, and without an F1 against the source's answers. An observation has a
row for each detection: its box, score and class, its points, and the picture's width and height.
All are in pixels, because these overlaps change when a picture is stretched.
"""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.data.shapes import Shape
from edgefleet_builder.data.truths import Truths
from edgefleet_builder.metrics import Observation, Pairs, Score, agreement_score
from edgefleet_builder.metrics.boxes import (
    LEAST_SCORE,
    NOTABLE_SCORE,
    POINTS_PER_ERROR,
    SAME_BOX,
    SIDE,
    WEAK_BOXES,
)
from edgefleet_builder.metrics.precision import (
    Matches,
    jackknife_margin,
    match_picture,
    mean_precision,
)
from edgefleet_builder.spec import Budget
from edgefleet_common.errors import InputError
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import OutputSpec, oriented
from edgefleet_targets.tasks.boxes import Floats, match
from edgefleet_targets.tasks.decoders import Candidates
from edgefleet_targets.tasks.detection import Detection
from edgefleet_targets.tasks.pose import FILLED, Pose, similarity, similarity_to
from edgefleet_targets.tensors import Tensors

Pair = tuple[Observation, Observation]

POINTS = slice(6, -2)  # The columns.
MOST_FOUND = 300
POSES_OF_A_CLASS = 20  # As COCO counts them.
LOSS_PER_OKS = 4  # The squared share of a box's overlap that costs as much mAP as 1 of OKS.


class _BoxesWithPoints:
    names: tuple[str, str]  # With labels, and without.
    task_type: type[Detection]
    values: int  # Of each point.

    def __init__(self, output: OutputSpec, budget: Budget, truths: Truths) -> None:
        everything = {"score_threshold": LEAST_SCORE, "max_detections": MOST_FOUND}
        self._task = self.task_type(msgspec.structs.replace(output, **everything), ())
        self._served, self._truths = self.task_type(output, ()), truths
        self.labelled = truths.shapes is not None
        self.name = self.names[not self.labelled]
        self.budget = budget.max_drop if self.labelled else 100 * (1 - budget.min_agreement)

    def observe(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        rows = self._task.rows(outputs, geometry)
        assert geometry is not None
        size = np.tile([geometry.x.source, geometry.y.source], (len(rows), 1))
        return np.hstack([rows, size]).astype(np.float32)

    def trace(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        """Returns every candidate before suppression, in the input's pixels.

        In place of the picture's size stands whether the model suppresses by itself.
        """
        found = self._task.candidates(outputs, geometry, -math.inf)
        assert found.points is not None
        count = len(found.scores)
        more = found.points.reshape(count, -1), np.full((count, 2), found.final)
        return np.column_stack([found.boxes, found.scores, found.classes, *more]).astype(np.float32)

    def error(self, pairs: Pairs) -> float:
        """Returns the squared change of scores and points, relative to the squared scores."""
        moved = weight = 0.0
        for pair in pairs:
            before, after = self._counterparts(*pair)
            lost = np.minimum(self._squared_loss(self._alike(before, after)), 1)
            moved += float((before[:, 4] ** 2 * lost + (before[:, 4] - after[:, 4]) ** 2).sum())
            weight += float((before[:, 4] ** 2).sum())
        return 100 * moved / weight if weight else 0.0

    def forecast(self, pairs: Pairs) -> float:
        if self.labelled:
            return POINTS_PER_ERROR * self.error(pairs)
        return self._agreement([(self._answer(a), self._answer(b)) for a, b in pairs]).drop

    def score(self, pairs: Pairs) -> Score:
        seen = list(pairs)
        agreement = self._agreement(seen)
        if not self.labelled:
            return agreement
        was = [self._matches(at, source) for at, (source, _) in enumerate(seen)]
        reference = mean_precision(was)
        if all(np.array_equal(a, b) for a, b in seen):
            return Score(reference, reference, agreement.score, (0.0, 0.0))
        now = [self._matches(at, artifact) for at, (_, artifact) in enumerate(seen)]
        score, margin = mean_precision(now), jackknife_margin(was, now)
        drop = reference - score
        return Score(score, reference, agreement.score, (drop - margin, drop + margin))

    def _alike(self, source: Observation, artifact: Observation) -> Floats:
        """The overlap of each row with its counterpart. The axes before the columns broadcast."""
        raise NotImplementedError

    def _squared_loss(self, alike: Floats) -> Floats:
        return (1 - alike) ** 2

    def _credit(self, alike: float) -> float:
        """What a match with the source's answer counts for."""
        return 1.0

    def _against_truth(
        self, found: Observation, true: Observation, shapes: Sequence[Shape], size: Floats
    ) -> Matches:
        """`true` is in pixels, and `size` is the picture's width and height."""
        raise NotImplementedError

    def _points(self, rows: Observation) -> Floats:
        flat = rows[..., POINTS].astype(np.float64)
        return flat.reshape(*flat.shape[:-1], flat.shape[-1] // self.values, self.values)

    def _matches(self, picture: int, found: Observation) -> Matches:
        assert self._truths.boxes is not None
        assert self._truths.shapes is not None
        size = found[0, -2:].astype(np.float64) if len(found) else np.ones(2)
        true = self._truths.boxes[picture] * [*size / SIDE, *size / SIDE, 1, 1]
        return self._against_truth(found, true, self._truths.shapes[picture], size)

    def _paired(self, a: Observation, b: Observation) -> list[tuple[int, int, float]]:
        alike = self._alike(a[:, None], b) * (a[:, 5, None] == b[:, 5])
        return [(i, j, float(alike[i, j])) for i, j in match(alike, SAME_BOX)]

    def _counterparts(self, source: Observation, artifact: Observation) -> Pair:
        """Pairs each notable candidate of the source with the same candidate of the artifact."""
        if len(source) == 1 or not source[:, -1].any():
            matters = np.maximum(source[:, 4], artifact[:, 4]) > NOTABLE_SCORE
            return source[matters], artifact[matters]
        before, others = (it[it[:, 4] > NOTABLE_SCORE] for it in (source, artifact))
        after = before.copy()
        after[:, 4] = 0  # Gone, unless a like one is found.
        for i, j, _ in self._paired(before, others):
            after[i] = others[j]
        return before, after

    def _answer(self, trace: Observation) -> Observation:
        rows = trace[trace[:, 4] > self._served.threshold]
        final, points = bool(rows[:, -1].any()), self._points(rows)
        found = Candidates(rows[:, :4], rows[:, 4], rows[:, 5], final=final, points=points)
        answer: Observation = rows[self._served.kept(found)]
        return answer

    def _agreement(self, pairs: Sequence[Pair]) -> Score:
        """If neither finds anything, the source's best under the threshold are looked for."""

        def credit(a: Observation, b: Observation) -> float:
            return sum(self._credit(alike) for _, _, alike in self._paired(a, b))

        answers = [[it[it[:, 4] > self._served.threshold] for it in pair] for pair in pairs]
        matched, found = np.array([(2 * credit(a, b), len(a) + len(b)) for a, b in answers]).T
        if found.any():
            f1 = matched.sum() / found.sum()
            return agreement_score(f1 + (matched - f1 * found) / found.mean())
        weak = [credit(a[:WEAK_BOXES], b) / len(a[:WEAK_BOXES]) for a, b in pairs if len(a)]
        return agreement_score(weak) if weak else Score(0.0, 0.0, 0.0, (0.0, 100.0))


class Poses(_BoxesWithPoints):
    """COCO's mAP of keypoints.

    As in Ultralytics, any other number of them than 17 has sigmas of 1 over that number, and an
    object of no stated area fills 53% of its box.
    """

    names, task_type, values = ("OKS mAP", "pose F1"), Pose, 3

    def __init__(self, output: OutputSpec, budget: Budget, truths: Truths) -> None:
        super().__init__(output, budget, truths)
        count, task = output.options["keypoints"], Pose(output, ())
        self._sigmas = task.sigmas(count, 1 / count) if self.labelled else task.sigmas(count)
        labelled = {len(it.keypoints) for shapes in truths.shapes or () for it in shapes}
        if other := labelled - {0, count}:
            raise InputError(
                f"The evaluation data has {min(other)} keypoints for an object, but the model "
                f"gives {count}. Evaluate on data with the keypoints that it was trained on."
            )

    def _alike(self, source: Observation, artifact: Observation) -> Floats:
        a, b = self._points(source), self._points(artifact)
        return similarity_to(a, source[..., :4], b, self._sigmas)

    def _squared_loss(self, alike: Floats) -> Floats:
        return LOSS_PER_OKS * (1 - alike)  # OKS falls with the square of a small distance.

    def _credit(self, alike: float) -> float:
        return alike

    def _against_truth(
        self, found: Observation, true: Observation, shapes: Sequence[Shape], size: Floats
    ) -> Matches:
        found = found[np.tril(found[:, 5, None] == found[:, 5]).sum(axis=1) <= POSES_OF_A_CLASS]
        got, sides = self._points(found)[:, None, :, :2], true[:, 2:4] - true[:, :2]
        points = true_keypoints(shapes, len(self._sigmas), size)
        stated = np.array([it.area or 0 for it in shapes]) * size.prod()
        areas = np.where(stated > 0, stated, FILLED * sides.prod(axis=1))
        # An object with no labelled keypoint excuses any that lie in or near its box.
        is_bare = points[..., 2].sum(axis=1) == 0
        nearest = got.clip((true[:, :2] - sides)[:, None], (true[:, 2:4] + sides)[:, None])
        places = np.where(is_bare[:, None, None], nearest, points[..., :2])
        alike = similarity(places, got, points[..., 2] + is_bare[:, None], areas, self._sigmas)
        return match_picture(found, true, alike, is_bare | (true[:, 4] > 0))


class OrientedBoxes(_BoxesWithPoints):
    """The mAP that Ultralytics gives for oriented boxes: COCO's, with ProbIoU as the overlap."""

    names, task_type, values = ("oriented mAP", "oriented F1"), Detection, 2

    def _alike(self, source: Observation, artifact: Observation) -> Floats:
        return oriented.overlap(self._points(source), self._points(artifact))

    def _against_truth(
        self, found: Observation, true: Observation, shapes: Sequence[Shape], size: Floats
    ) -> Matches:
        is_crowd, alike = true[:, 4] > 0, _shares_inside(found, true)
        for at in np.flatnonzero(~is_crowd).tolist() if len(found) else ():
            alike[:, at] = oriented.overlap(self._points(found), true_corners(shapes[at], size))
        return match_picture(found, true, alike, is_crowd)


def true_keypoints(shapes: Sequence[Shape], count: int, size: Floats) -> Floats:
    """Each one's x and y in pixels, and 1 if it is labelled."""
    rows = [it.keypoints or [(0, 0, 0)] * count for it in shapes]
    points = np.array(rows, np.float64).reshape(len(shapes), count, 3) * [*size, 1]
    points[..., 2] = points[..., 2] > 0
    return np.asarray(points)


def true_corners(shape: Shape, size: Floats) -> Floats:
    """The smallest rectangle around an annotation, in pixels. Its own corners may be askew."""
    points = shape.corners or [it for polygon in shape.polygons for it in polygon]
    return oriented.smallest_box(np.array(points) * size)


def _shares_inside(found: Observation, true: Observation) -> NDArray[Any]:
    """The share of each found box that lies in each true one."""
    low, high = (
        np.maximum(found[:, None, :2], true[:, :2]),
        np.minimum(found[:, None, 2:4], true[:, 2:4]),
    )
    areas = (found[:, 2:4] - found[:, :2]).prod(axis=1)
    return np.asarray((high - low).clip(0).prod(axis=2) / np.maximum(areas[:, None], 1e-9))
