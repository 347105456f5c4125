"""The metric of detectors: COCO mAP or, without labels, the F1 of boxes that match the source's.

An observation has a row for each box: its corners on a picture of `SIDE` by `SIDE`, its score and
its class. Overlaps do not change when a picture is stretched.
"""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from edgefleet_builder.metrics import Z95, Observation, Pairs, Score, agreement_score
from edgefleet_builder.spec import Budget
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import OutputSpec
from edgefleet_targets.tasks.boxes import match, suppress
from edgefleet_targets.tasks.detection import Detection, class_overlaps
from edgefleet_targets.tensors import Tensors

SIDE = 1000
LEAST_SCORE = 0.001
MAX_BOXES = 100  # As COCO counts them.
SAME_BOX = 0.5
WEAK_BOXES = 3  # Of each picture.
ANY_SIZE = {"any": [0, 1e5**2]}
JACKKNIFE_GROUPS = 10
T95 = 2.262 / Z95  # Widens an interval that rests on ten groups.
NOTABLE_SCORE = 0.02
POINTS_PER_ERROR = 0.3  # Of mAP. It held for YOLOX-nano over drops from 0.5 to 13 points.


class Boxes:
    def __init__(
        self, output: OutputSpec, budget: Budget, truths: Sequence[Observation] | None
    ) -> None:
        """Takes the true boxes, if there are any.

        In a row, 1 in place of the score marks a crowd.
        """
        everything = {"score_threshold": LEAST_SCORE, "max_detections": MAX_BOXES}
        self._task = Detection(msgspec.structs.replace(output, **everything), ())
        self._threshold = output.score_threshold
        self._overlap = output.iou_threshold
        self._truths = truths
        self.labelled = truths is not None
        self.name = "mAP" if self.labelled else "box F1"
        self.budget = budget.max_drop if self.labelled else 100 * (1 - budget.min_agreement)

    def observe(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        rows = self._task.rows(outputs, geometry)
        assert geometry is not None
        rows[:, :4] *= SIDE / np.tile([geometry.x.source, geometry.y.source], 2)
        return rows.astype(np.float32)

    def trace(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        """Returns every candidate box before suppression, in the input's pixels.

        Suppression would turn small changes into jumps. A model that suppresses by itself gives its
        boxes in no fixed order, and is marked by a 7th column.
        """
        found = self._task.candidates(outputs, geometry, -math.inf)
        columns = [found.boxes, found.scores, found.classes, *[found.classes] * found.final]
        return np.column_stack(columns).astype(np.float32)

    def error(self, pairs: Pairs) -> float:
        """Returns the squared change of scores and boxes, relative to the squared scores."""
        moved = weight = 0.0
        for source, artifact in pairs:
            before, after = _pair_candidates(source, artifact)
            sizes = np.maximum(before[:, 2:4] - before[:, :2], 1)
            shift = (np.abs(after[:, :4] - before[:, :4]) / np.tile(sizes, 2)).sum(axis=1)
            lost = before[:, 4] * np.minimum(shift, 1)  # About the overlap that is lost.
            moved += float((lost**2 + (before[:, 4] - after[:, 4]) ** 2).sum())
            weight += float((before[:, 4] ** 2).sum())
        return 100 * moved / weight if weight else 0.0

    def forecast(self, pairs: Pairs) -> float:
        if self.labelled:
            return POINTS_PER_ERROR * self.error(pairs)
        return self._agreement(
            [(self._final_boxes(a), self._final_boxes(b)) for a, b in pairs]
        ).drop

    def _final_boxes(self, trace: Observation) -> Observation:
        rows = trace[trace[:, 4] > self._threshold]
        rows = rows[np.argsort(-rows[:, 4], kind="stable")]
        final: Observation = rows[suppress(rows[:, :4], rows[:, 5], self._overlap, MAX_BOXES)]
        return final

    def score(self, pairs: Pairs) -> Score:
        seen = list(pairs)
        agreement = self._agreement(seen)
        if self._truths is None:
            return agreement
        reference, score = _map_of_both(seen, self._truths)
        drop, margin = reference - score, _jackknife_margin(seen, self._truths)
        return Score(score, reference, agreement.score, (drop - margin, drop + margin))

    def _agreement(self, pairs: Sequence[tuple[Observation, Observation]]) -> Score:
        counts = []
        for pair in pairs:
            a, b = (rows[rows[:, 4] > self._threshold] for rows in pair)
            counts.append((2 * len(match(class_overlaps(a, b), SAME_BOX)), len(a) + len(b)))
        matched, boxes = np.array(counts, np.float64).T
        if not boxes.any():
            return _agreement_of_weak_boxes(pairs)
        f1 = matched.sum() / boxes.sum()
        return agreement_score(f1 + (matched - f1 * boxes) / boxes.mean())  # Each picture's part.


def _agreement_of_weak_boxes(pairs: Sequence[tuple[Observation, Observation]]) -> Score:
    """Compares the source's best boxes under the threshold, when neither model finds any.

    Two empty answers do not count as agreement. If the source has no weak boxes either, the
    agreement and the drop are both zero, and the interval runs from 0 to 100.
    """
    best = [(source[:WEAK_BOXES], artifact) for source, artifact in pairs if len(source)]
    if not best:
        return Score(0.0, 0.0, 0.0, (0.0, 100.0))
    return agreement_score([len(match(class_overlaps(a, b), SAME_BOX)) / len(a) for a, b in best])


def _pair_candidates(source: Observation, artifact: Observation) -> tuple[Observation, Observation]:
    """Pairs each notable candidate of the source with the same candidate of the artifact."""
    if source.shape == artifact.shape and source.shape[1] == 6:
        matters = np.maximum(source[:, 4], artifact[:, 4]) > NOTABLE_SCORE
        return source[matters], artifact[matters]
    before = source[source[:, 4] > NOTABLE_SCORE]
    after = before * [1, 1, 1, 1, 0, 1, 1][: source.shape[1]]  # Gone, unless a like box is found.
    for i, j in match(class_overlaps(before, artifact), SAME_BOX):
        after[i] = artifact[j]
    return before, after


def mean_average_precision(found: Sequence[Observation], truths: Sequence[Observation]) -> float:
    from faster_coco_eval import COCO, COCOeval_faster

    classes = {int(index) for rows in truths for index in rows[:, 5]}
    if not classes or not any(map(len, found)):
        return 0.0
    common = {
        "images": [{"id": i} for i in range(len(truths))],
        "categories": [{"id": index} for index in sorted(classes)],
    }
    expected = COCO(common | {"annotations": _annotations(truths, "iscrowd")})
    got = COCO(common | {"annotations": _annotations(found, "score")})
    evaluation = COCOeval_faster(
        expected, got, "bbox", ranges=ANY_SIZE, print_function=lambda *_: None
    )
    evaluation.params.maxDets = [MAX_BOXES]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"][:, :, :, 0, -1]
    return 100 * float(precision[precision >= 0].mean()) if (precision >= 0).any() else 0.0


def _annotations(pictures: Sequence[Observation], fifth: str) -> list[dict[str, Any]]:
    rows = ((image, row) for image, boxes in enumerate(pictures) for row in boxes.tolist())
    return [
        {
            "id": number,
            "image_id": image,
            "category_id": int(index),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": (x2 - x1) * (y2 - y1),
            fifth: value if fifth == "score" else int(value),
        }
        for number, (image, (x1, y1, x2, y2, value, index)) in enumerate(rows, 1)
    ]


def _map_of_both(
    pairs: Sequence[tuple[Observation, Observation]], truths: Sequence[Observation]
) -> tuple[float, float]:
    source, artifact = zip(*pairs, strict=True)
    return mean_average_precision(source, truths), mean_average_precision(artifact, truths)


def _jackknife_margin(
    pairs: Sequence[tuple[Observation, Observation]], truths: Sequence[Observation]
) -> float:
    """Estimates the 95% margin of the drop, by leaving out each tenth of the pictures in turn.

    A standard error cannot be used, because mAP is not a mean over pictures.
    """
    if all(np.array_equal(a, b) for a, b in pairs):
        return 0.0
    groups = min(JACKKNIFE_GROUPS, len(pairs))
    if groups < 2:
        return 100.0
    drops = []
    for group in range(groups):
        kept = [i for i in range(len(pairs)) if i % groups != group]
        before, after = _map_of_both([pairs[i] for i in kept], [truths[i] for i in kept])
        drops.append(before - after)
    return Z95 * T95 * float(np.std(drops)) * math.sqrt(groups - 1)
