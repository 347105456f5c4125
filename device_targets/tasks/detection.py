"""Scored boxes, in the pixels of the upright original."""

from collections.abc import Sequence

import numpy as np

from device_targets.errors import ModelError
from device_targets.preprocess import Geometry
from device_targets.tasks import OutputSpec, Prediction, label_of, require_finite
from device_targets.tasks.boxes import Floats, match, overlaps, suppress
from device_targets.tasks.decoders import Candidates, find_decoder
from device_targets.tensors import Tensors

MAX_CANDIDATES = 10_000  # Bounds the time of suppression, whatever a model gives.
LEAST_OVERLAP = 0.3
LEAST_WEIGHT = 0.25


class Detection:
    def __init__(self, spec: OutputSpec, labels: Sequence[str]) -> None:
        self._spec = spec
        self._labels = labels
        self._decoder = find_decoder(spec.decoder)

    def decode(self, outputs: Tensors, geometry: Geometry | None) -> list[Prediction]:
        return [
            Prediction(
                int(index),
                label_of(int(index), self._labels),
                round(score, 6),
                (round(x1, 2), round(y1, 2), round(x2, 2), round(y2, 2)),
            )
            for x1, y1, x2, y2, score, index in self.rows(outputs, geometry).tolist()
        ]

    def candidates(self, outputs: Tensors, geometry: Geometry | None, least: float) -> Candidates:
        if geometry is None:
            raise ModelError("A detector needs a picture as its input.")
        require_finite(outputs)
        found = self._decoder(outputs, (geometry.y.output, geometry.x.output), least)
        if self._labels and found.class_count not in (None, len(self._labels)):
            raise ModelError(
                f"The model gave {found.class_count} classes for {len(self._labels)} labels."
            )
        return found

    def rows(self, outputs: Tensors, geometry: Geometry | None) -> Floats:
        """x1, y1, x2, y2, score and class of each detection, best first."""
        spec = self._spec
        found = self.candidates(outputs, geometry, spec.score_threshold)
        assert geometry is not None
        kept = np.flatnonzero(found.scores > spec.score_threshold)
        kept = kept[np.argsort(-found.scores[kept], kind="stable")[:MAX_CANDIDATES]]
        if not found.final:
            boxes, classes = found.boxes[kept], found.classes[kept]
            kept = kept[suppress(boxes, classes, spec.iou_threshold, spec.max_detections)]
        kept = kept[: spec.max_detections]
        rows = np.column_stack([found.boxes[kept], found.scores[kept], found.classes[kept].round()])
        rows[:, 0:4:2] = geometry.x.to_source(rows[:, 0:4:2])
        rows[:, 1:4:2] = geometry.y.to_source(rows[:, 1:4:2])
        return rows

    def distance(self, expected: Sequence[Prediction], got: Sequence[Prediction]) -> float:
        """The share of weight that no like box covers.

        A box weighs what its score has above the threshold, so a marginal one may come and go.
        """
        if not expected and not got:
            return 0.0
        names: dict[tuple[int, str], int] = {}
        a, b = (self._weighed(answer, names) for answer in (expected, got))
        whole = max(a[:, 4].sum(), b[:, 4].sum())
        return float((whole - shared_weight(a, b)) / max(whole, LEAST_WEIGHT))

    def _weighed(self, answer: Sequence[Prediction], names: dict[tuple[int, str], int]) -> Floats:
        rows = [
            (
                *(p.box or (0, 0, 0, 0)),
                max(0.0, p.score - self._spec.score_threshold),
                names.setdefault((p.index, p.label), len(names)),
            )
            for p in answer
        ]
        return np.array(rows, np.float64).reshape(-1, 6)


def likeness(a: Floats, b: Floats) -> Floats:
    """The overlap of each pair of rows, or 0 where their classes differ."""
    # A pixel of margin lets a box that was clipped to nothing match itself.
    margin = np.array([-0.5, -0.5, 0.5, 0.5])
    alike: Floats = overlaps(a[:, :4] + margin, b[:, :4] + margin) * (a[:, 5, None] == b[:, 5])
    return alike


def shared_weight(a: Floats, b: Floats) -> float:
    """The lesser score of each matched pair of rows, times their overlap, summed."""
    alike = likeness(a, b)
    return float(sum(min(a[i, 4], b[j, 4]) * alike[i, j] for i, j in match(alike, LEAST_OVERLAP)))
