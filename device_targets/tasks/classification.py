"""One score for each class."""

from collections.abc import Sequence

import numpy as np

from device_targets.errors import ModelError
from device_targets.preprocess import Geometry
from device_targets.tasks import OutputSpec, Prediction
from device_targets.tensors import Tensors


class Classification:
    def __init__(self, spec: OutputSpec, labels: Sequence[str]) -> None:
        self._spec = spec
        self._labels = labels

    def decode(self, outputs: Tensors, geometry: Geometry) -> list[Prediction]:
        scores = next(iter(outputs.values())).astype(np.float64).ravel()
        if not np.isfinite(scores).all():
            raise ModelError("The model's outputs hold NaN or infinity.")
        if self._labels and len(self._labels) != scores.size:
            raise ModelError(f"The model gave {scores.size} scores for {len(self._labels)} labels.")
        if self._spec.softmax:
            scores = np.exp(scores - scores.max())
            scores /= scores.sum()
        best = np.argsort(-scores, kind="stable")[: self._spec.top_k].tolist()
        return [Prediction(i, self._label(i), round(float(scores[i]), 6)) for i in best]

    def distance(self, expected: Sequence[Prediction], got: Sequence[Prediction]) -> float:
        """The share of the listed probability that moved, so a near tie may change order freely."""
        wanted = {(p.index, p.label): p.score for p in expected}
        shared = sum(min(p.score, wanted.get((p.index, p.label), 0.0)) for p in got)
        listed = max(sum(wanted.values()), sum(p.score for p in got))
        return 1 - shared / listed if listed > 0 else 1.0

    def _label(self, index: int) -> str:
        return self._labels[index] if self._labels else str(index)
