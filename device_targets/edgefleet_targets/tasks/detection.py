"""Scored boxes, in the pixels of the upright original."""

from functools import cached_property

import numpy as np

from edgefleet_common.errors import ModelError
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import (
    Prediction,
    Predictions,
    Signals,
    Task,
    label_of,
    require_finite,
)
from edgefleet_targets.tasks.boxes import Floats, match, overlaps, suppress
from edgefleet_targets.tasks.decoders import Candidates, Decoder, find_decoder
from edgefleet_targets.tensors import Tensors

MAX_CANDIDATES = 10_000  # Bounds the time of suppression, whatever a model gives.
LEAST_OVERLAP = 0.3
LEAST_WEIGHT = 0.25
SAME_OBJECT = 0.5  # The overlap from which two releases have found the same thing.


class Detection(Task):
    has_classes = True
    columns = ("Label", "Score", "Box")

    @cached_property
    def _decoder(self) -> Decoder:
        """Finds the decoder on use, because comparing answers needs no plugin."""
        return find_decoder(self.spec.decoder)

    @property
    def threshold(self) -> float:
        return self.spec.score_threshold

    def decode(self, outputs: Tensors, geometry: Geometry | None) -> list[Prediction]:
        return [
            Prediction(
                int(index),
                label_of(int(index), self.labels),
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
        if self.labels and found.class_count not in (None, len(self.labels)):
            raise ModelError(
                f"The model gave {found.class_count} classes for {len(self.labels)} labels."
            )
        return found

    def rows(self, outputs: Tensors, geometry: Geometry | None) -> Floats:
        """x1, y1, x2, y2, score and class of each detection, best first."""
        spec = self.spec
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

    def distance(self, expected: Predictions, got: Predictions) -> float:
        """The share of weight that no like box covers.

        A box weighs what its score has above the threshold, so a marginal one may come and go.
        """
        if not expected and not got:
            return 0.0
        names: dict[tuple[int, str], int] = {}
        a, b = (self._weighted_rows(answer, names) for answer in (expected, got))
        whole = max(a[:, 4].sum(), b[:, 4].sum())
        return float((whole - matched_weight(a, b)) / max(whole, LEAST_WEIGHT))

    def agreement(self, old: Predictions, new: Predictions) -> float | None:
        """The F1 of matched boxes."""
        if not old and not new:
            return None
        alike = np.reshape([a.label == b.label for a in old for b in new], (len(old), len(new)))
        matched = match(_overlaps(old, new) * alike, SAME_OBJECT)
        return 2 * len(matched) / (len(old) + len(new))

    def paired_labels(self, old: Predictions, new: Predictions) -> list[tuple[str, str]]:
        return [(old[i].label, new[j].label) for i, j in match(_overlaps(old, new), SAME_OBJECT)]

    def signals(self, answer: Predictions) -> Signals:
        return Signals((answer[0].index, answer[0].score) if answer else None, len(answer))

    def cells(self, prediction: Prediction) -> tuple[str, ...]:
        return *super().cells(prediction), " ".join(f"{n:.0f}" for n in prediction.box or ())

    def _weighted_rows(self, answer: Predictions, names: dict[tuple[int, str], int]) -> Floats:
        rows = [
            (
                *(p.box or (0, 0, 0, 0)),
                max(0.0, p.score - self.spec.score_threshold),
                names.setdefault((p.index, p.label), len(names)),
            )
            for p in answer
        ]
        return np.array(rows, np.float64).reshape(-1, 6)


def _overlaps(old: Predictions, new: Predictions) -> Floats:
    """The overlap of each pair of boxes, whatever their classes."""
    a, b = ([(*(it.box or (0, 0, 0, 0)), 0, 0) for it in side] for side in (old, new))
    return class_overlaps(np.reshape(a, (-1, 6)), np.reshape(b, (-1, 6)))


def class_overlaps(a: Floats, b: Floats) -> Floats:
    """The overlap of each pair of rows, or 0 where their classes differ."""
    # A pixel of margin lets a box that was clipped to nothing match itself.
    margin = np.array([-0.5, -0.5, 0.5, 0.5])
    alike: Floats = overlaps(a[:, :4] + margin, b[:, :4] + margin) * (a[:, 5, None] == b[:, 5])
    return alike


def matched_weight(a: Floats, b: Floats) -> float:
    """The lesser score of each matched pair of rows, times their overlap, summed."""
    alike = class_overlaps(a, b)
    return float(sum(min(a[i, 4], b[j, 4]) * alike[i, j] for i, j in match(alike, LEAST_OVERLAP)))
