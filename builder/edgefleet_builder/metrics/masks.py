"""The metric of instance segmentation: COCO's mask mAP or, without labels, an F1 of masks.

An observation is an answer as JSON, under a low threshold.
"""

import math
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from edgefleet_builder.data.true_masks import true_mask
from edgefleet_builder.data.truths import Truths
from edgefleet_builder.metrics import Observation, Pairs, Score, agreement_score
from edgefleet_builder.metrics.boxes import (
    LEAST_SCORE,
    MAX_BOXES,
    POINTS_PER_ERROR,
    SAME_BOX,
    WEAK_BOXES,
    Boxes,
)
from edgefleet_builder.metrics.precision import (
    Matches,
    jackknife_margin,
    match_picture,
    mean_precision,
)
from edgefleet_builder.spec import Budget
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import Mask, OutputSpec, Prediction, Predictions
from edgefleet_targets.tasks.boxes import Floats, match, suppress
from edgefleet_targets.tasks.detection import class_overlaps
from edgefleet_targets.tasks.segmentation.instances import Instances, prototypes
from edgefleet_targets.tensors import Tensors

TRACED_SIDE = 48  # In cells.
CELL = -1  # In place of a score, it marks a row of a trace as a cell of the prototypes.
HEAD = 7  # The columns of a trace before the weights.


class ObjectMasks:
    def __init__(self, output: OutputSpec, budget: Budget, truths: Truths) -> None:
        everything = {"score_threshold": LEAST_SCORE, "max_detections": MAX_BOXES}
        self._task = Instances(msgspec.structs.replace(output, **everything), ())
        self._output, self._truths, self._boxes = output, truths, Boxes(output, budget, None)
        self.labelled = truths.shapes is not None
        self.name = "mask mAP" if self.labelled else "mask F1"
        self.budget = budget.max_drop if self.labelled else 100 * (1 - budget.min_agreement)

    def observe(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        return np.frombuffer(msgspec.json.encode(self._task.decode(outputs, geometry)), np.uint8)

    def trace(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        """Returns a row for each candidate and then for some cells, in the input's pixels.

        A candidate has its box, score, class, whether it is final, and its weights. A cell has its
        centre, CELL as its score, and its prototypes.
        """
        found, weights = self._task.weighted_candidates(outputs, geometry, -math.inf)
        assert geometry is not None
        final = np.full(len(weights), found.final)
        candidates = np.column_stack([found.boxes, found.scores, found.classes, final, weights])
        maps = prototypes(outputs, geometry)
        step = -(-max(maps.shape[1:]) // TRACED_SIDE)
        rows, columns = np.mgrid[: maps.shape[1] : step, : maps.shape[2] : step].reshape(2, -1)
        cells = np.full((len(rows), candidates.shape[1]), CELL, np.float32)
        cells[:, :2] = (np.column_stack([columns, rows]) + 0.5) * geometry.y.output / maps.shape[1]
        cells[:, HEAD:] = maps[:, rows, columns].T
        return np.vstack([candidates, cells]).astype(np.float32)

    def error(self, pairs: Pairs) -> float:
        """Returns the error of the boxes, and the squared change of the masks in the source's."""
        boxes, moved, weight = [], 0.0, 0.0
        for source, artifact in pairs:
            boxes.append((_box_trace(source), _box_trace(artifact)))
            for score, before, after in self._masks_of_both(source, artifact):
                change = float(np.square(before - after).sum()) / max(float(before.sum()), 1)
                moved, weight = moved + score**2 * min(change, 1), weight + score**2
        return self._boxes.error(boxes) + (100 * moved / weight if weight else 0.0)

    def forecast(self, pairs: Pairs) -> float:
        if self.labelled:
            return POINTS_PER_ERROR * self.error(pairs)
        boxes, credits = [], []
        for source, artifact in pairs:
            boxes.append((_box_trace(source), _box_trace(artifact)))
            for _, before, after in self._masks_of_both(source, artifact):
                a, b = before > 0.5, after > 0.5
                credits.append(self._task.credit(float(((a & b).sum() + 1) / ((a | b).sum() + 1))))
        return self._boxes.forecast(boxes) + 100 * (1 - float(np.mean(credits or [1])))

    def score(self, pairs: Pairs) -> Score:
        was, now, counts, weak, is_same = [], [], [], [], True
        for index, pair in enumerate(pairs):
            source, artifact = (msgspec.json.decode(it.data, type=list[Prediction]) for it in pair)
            a, b = (
                [it for it in side if it.score > self._output.score_threshold]
                for side in (source, artifact)
            )
            counts.append((2 * self._matched(a, b), len(a) + len(b)))
            if source and not a + b:
                weak.append(self._matched(source[:WEAK_BOXES], artifact) / len(source[:WEAK_BOXES]))
            if self.labelled:
                was.append(self._against_truth(index, source))
                now.append(was[-1] if source == artifact else self._against_truth(index, artifact))
                is_same &= source == artifact
        agreement = _agreement(counts, weak)
        if not self.labelled:
            return agreement
        reference, score = mean_precision(was), mean_precision(now)
        drop, margin = reference - score, 0.0 if is_same else jackknife_margin(was, now)
        return Score(score, reference, agreement.score, (drop - margin, drop + margin))

    def _matched(self, a: Predictions, b: Predictions) -> float:
        same = np.reshape([x.index == y.index for x in a for y in b], (len(a), len(b)))
        alike = self._task.likeness(a, b) * same
        return sum(self._task.credit(float(alike[it])) for it in match(alike, SAME_BOX))

    def _against_truth(self, sample: int, found: Predictions) -> Matches:
        from faster_coco_eval.core import mask as coco

        assert self._truths.boxes is not None
        assert self._truths.shapes is not None
        true, got = self._truths.boxes[sample], [it.mask for it in found if it.mask]
        is_crowd, alike = true[:, 4] > 0, np.zeros((len(found), len(true)))
        if alike.size:
            wanted = [true_mask(it, got[0].size) for it in self._truths.shapes[sample]]
            alike = coco.iou(_as_coco(got), _as_coco(wanted), is_crowd.astype(int).tolist())
        rows = np.reshape([(0, 0, 0, 0, it.score, it.index) for it in found], (-1, 6))
        return match_picture(rows, true, np.asarray(alike), is_crowd)

    def _masks_of_both(
        self, source: Observation, artifact: Observation
    ) -> Iterator[tuple[float, Floats, Floats]]:
        """For each object of the source: its score, and both models' shares in its box's cells."""
        cells, other_cells = (it[it[:, 4] == CELL] for it in (source, artifact))
        rows = source[source[:, 4] > self._output.score_threshold]
        rows = rows[np.argsort(-rows[:, 4], kind="stable")]
        rows = rows[suppress(rows[:, :4], rows[:, 5], self._output.iou_threshold, MAX_BOXES)]
        others = artifact[artifact[:, 4] > self._output.score_threshold / 4]
        for i, j in match(class_overlaps(rows, others), SAME_BOX):
            inside = ((cells[:, :2] >= rows[i, :2]) & (cells[:, :2] < rows[i, 2:4])).all(axis=1)
            sums = (
                cells[inside, HEAD:] @ rows[i, HEAD:],
                other_cells[inside, HEAD:] @ others[j, HEAD:],
            )
            before, after = ((1 + np.tanh(it / 2)) / 2 for it in sums)
            yield float(rows[i, 4]), before, after


def _box_trace(trace: Observation) -> Observation:
    """The trace that `Boxes` would have made."""
    rows = trace[trace[:, 4] != CELL]
    return np.ascontiguousarray(rows[:, : HEAD if rows[:, HEAD - 1].any() else HEAD - 1])


def _agreement(counts: Sequence[tuple[float, int]], weak: Sequence[float]) -> Score:
    """If neither model finds anything, the source's best under the threshold are looked for."""
    matched, found = np.array(counts, np.float64).T
    if not found.any():
        return agreement_score(weak) if weak else Score(0.0, 0.0, 0.0, (0.0, 100.0))
    f1 = matched.sum() / found.sum()
    return agreement_score(f1 + (matched - f1 * found) / found.mean())  # Each picture's part.


def _as_coco(found: Sequence[Mask]) -> list[dict[str, object]]:
    return [{"size": list(it.size), "counts": it.counts.encode()} for it in found]
