"""Scored boxes, in the pixels of the upright original."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from edgefleet_common.errors import ModelError
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import (
    ORIENTED,
    Prediction,
    Predictions,
    Signals,
    Task,
    label_of,
    oriented,
    require_finite,
)
from edgefleet_targets.tasks.boxes import Floats, match, overlaps, suppress
from edgefleet_targets.tasks.decoders import Candidates, Decoder, find_decoder
from edgefleet_targets.tensors import Tensors

MAX_CANDIDATES = 10_000  # Bounds the time of suppression, whatever a model gives.
LEAST_OVERLAP = 0.3
LEAST_WEIGHT = 0.25
SAME_OBJECT = 0.5  # The overlap from which two releases have found the same thing.
SAME_ANGLE = 0.85  # The overlap from which oriented boxes agree in full.


class Detection(Task):
    has_classes = True
    columns: tuple[str, ...] = ("Label", "Score", "Box")

    @cached_property
    def _decoder(self) -> Decoder:
        """Finds the decoder on use, because comparing answers needs no plugin."""
        return find_decoder(self.spec)

    @property
    def threshold(self) -> float:
        return self.spec.score_threshold

    @property
    def detail(self) -> str | None:
        return "corners" if self.spec.decoder == ORIENTED else None

    def decode(self, outputs: Tensors, geometry: Geometry | None) -> list[Prediction]:
        return [
            Prediction(
                int(index),
                label_of(int(index), self.labels),
                round(score, 6),
                (round(x1, 2), round(y1, 2), round(x2, 2), round(y2, 2)),
                corners=tuple(zip(flat[::2], flat[1::2], strict=True)) if flat else None,
            )
            for x1, y1, x2, y2, score, index, *flat in self.rows(outputs, geometry).tolist()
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

    def kept(self, found: Candidates) -> NDArray[np.intp]:
        """The places of the candidates that pass the threshold and suppression, best first."""
        spec = self.spec
        kept = np.flatnonzero(found.scores > spec.score_threshold)
        if len(kept) < 2:
            return kept
        kept = kept[np.argsort(-found.scores[kept], kind="stable")[:MAX_CANDIDATES]]
        if not found.final:
            rule = found.classes[kept], spec.iou_threshold, spec.max_detections
            if found.points is not None and spec.decoder == ORIENTED:
                return kept[oriented.suppress(found.points[kept], *rule)]
            return kept[suppress(found.boxes[kept], *rule)]
        return kept[: spec.max_detections]

    def rows(self, outputs: Tensors, geometry: Geometry | None) -> Floats:
        """x1, y1, x2, y2, score and class of each detection, and then its points. Best first."""
        found = self.candidates(outputs, geometry, self.spec.score_threshold)
        assert geometry is not None
        kept = self.kept(found)
        rows = np.column_stack([found.boxes[kept], found.scores[kept], found.classes[kept].round()])
        rows[:, 0:4:2] = geometry.x.to_source(rows[:, 0:4:2])
        rows[:, 1:4:2] = geometry.y.to_source(rows[:, 1:4:2])
        if found.points is None:
            return rows
        return np.hstack([rows, _corners_in_source(found.points[kept], geometry).reshape(-1, 8)])

    def likeness(self, old: Predictions, new: Predictions, *, strict: bool = False) -> Floats:
        """The overlap of each pair of predictions, whatever their classes.

        It is `strict` between two runs of one model, where any difference counts.
        """
        if old and new and all(len(it.corners or ()) == 4 for it in (*old, *new)):
            a, b = (np.array([it.corners for it in side]) for side in (old, new))
            alike = (oriented.closeness if strict else oriented.overlap)(a[:, None], b)
            return np.where((a[:, None] == b).all(axis=(2, 3)), 1, alike)  # Also with no area.
        rows = ([(*(it.box or (0, 0, 0, 0)), 0, 0) for it in side] for side in (old, new))
        return class_overlaps(*(np.reshape(it, (-1, 6)) for it in rows))

    def distance(self, expected: Predictions, got: Predictions) -> float:
        """The share of weight that no like box covers.

        A box weighs what its score has above the threshold, so a marginal one may come and go.
        """
        if not expected and not got:
            return 0.0
        a, b = ([max(0.0, it.score - self.threshold) for it in side] for side in (expected, got))
        same = [(x.index, x.label) == (y.index, y.label) for x in expected for y in got]
        alike = self.likeness(expected, got, strict=True) * np.reshape(same, (len(a), len(b)))
        covered = sum(min(a[i], b[j]) * alike[i, j] for i, j in match(alike, LEAST_OVERLAP))
        whole = max(sum(a), sum(b))
        return float((whole - covered) / max(whole, LEAST_WEIGHT))

    def agreement(self, old: Predictions, new: Predictions) -> float | None:
        """The F1 of matched boxes."""
        if not old and not new:
            return None
        same = np.reshape([a.label == b.label for a in old for b in new], (len(old), len(new)))
        alike = self.likeness(old, new) * same
        matched = sum(self.credit(float(alike[it])) for it in match(alike, SAME_OBJECT))
        return 2 * matched / (len(old) + len(new))

    def credit(self, likeness: float) -> float:
        """What a match counts for. A stout oriented box overlaps itself by half at any angle."""
        if self.spec.decoder != ORIENTED:
            return 1.0
        return min(1.0, (likeness - SAME_OBJECT) / (SAME_ANGLE - SAME_OBJECT))

    def paired_labels(self, old: Predictions, new: Predictions) -> list[tuple[str, str]]:
        pairs = match(self.likeness(old, new), SAME_OBJECT)
        return [(old[i].label, new[j].label) for i, j in pairs]

    def signals(self, answer: Predictions) -> Signals:
        return Signals((answer[0].index, answer[0].score) if answer else None, len(answer))

    def cells(self, prediction: Prediction) -> tuple[str, ...]:
        return *super().cells(prediction), " ".join(f"{n:.0f}" for n in prediction.box or ())


def _corners_in_source(corners: Floats, geometry: Geometry) -> Floats:
    """They may lie outside the picture, or the box would lose its shape."""
    x, y = geometry.x, geometry.y
    scale = x.source / x.resized, y.source / y.resized
    return np.asarray(((corners - (x.offset, y.offset)) * scale).round(2))


def class_overlaps(a: Floats, b: Floats) -> Floats:
    """The overlap of each pair of rows, or 0 where their classes differ."""
    # A pixel of margin lets a box that was clipped to nothing match itself.
    margin = np.array([-0.5, -0.5, 0.5, 0.5])
    alike: Floats = overlaps(a[:, :4] + margin, b[:, :4] + margin) * (a[:, 5, None] == b[:, 5])
    return alike
