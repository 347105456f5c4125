"""One score for each class."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from device_targets.errors import ModelError
from device_targets.preprocess import Geometry
from device_targets.tasks import OutputSpec, Prediction, label_of, require_finite
from device_targets.tensors import Tensors


class Classification:
    def __init__(self, spec: OutputSpec, labels: Sequence[str]) -> None:
        self._spec = spec
        self._labels = labels

    def decode(self, outputs: Tensors, geometry: Geometry | None) -> list[Prediction]:
        scores = self.probabilities(outputs)
        if self._labels and len(self._labels) != scores.size:
            raise ModelError(f"The model gave {scores.size} scores for {len(self._labels)} labels.")
        best = np.argsort(-scores, kind="stable")[: self._spec.top_k].tolist()
        return [Prediction(i, label_of(i, self._labels), round(float(scores[i]), 6)) for i in best]

    def probabilities(self, outputs: Tensors) -> NDArray[np.float64]:
        """From the first output. A single score is that of the second of two classes."""
        require_finite(outputs)
        scores = next(iter(outputs.values())).astype(np.float64).ravel()
        if scores.size == 1:
            scores = np.append(0 if self._spec.softmax else 1 - scores, scores)
        if self._spec.softmax:
            scores = np.exp(scores - scores.max())
            scores /= scores.sum()
        return scores

    def distance(self, expected: Sequence[Prediction], got: Sequence[Prediction]) -> float:
        """The share of the listed probability that moved, so a near tie may change order freely."""
        wanted = {(p.index, p.label): p.score for p in expected}
        shared = sum(min(p.score, wanted.get((p.index, p.label), 0.0)) for p in got)
        listed = max(sum(wanted.values()), sum(p.score for p in got))
        return 1 - shared / listed if listed > 0 else 1.0
