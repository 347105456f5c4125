"""One score for each class."""

import numpy as np
from numpy.typing import NDArray

from device_targets.errors import ModelError
from device_targets.preprocess import Geometry
from device_targets.tasks import Prediction, Predictions, Signals, Task, label_of, require_finite
from device_targets.tensors import Tensors


class Classification(Task):
    has_classes = labels_name_the_output = True

    def decode(self, outputs: Tensors, geometry: Geometry | None) -> list[Prediction]:
        scores = self.probabilities(outputs)
        if self.labels and len(self.labels) != scores.size:
            raise ModelError(f"The model gave {scores.size} scores for {len(self.labels)} labels.")
        best = np.argsort(-scores, kind="stable")[: self.spec.top_k].tolist()
        return [Prediction(i, label_of(i, self.labels), round(float(scores[i]), 6)) for i in best]

    def probabilities(self, outputs: Tensors) -> NDArray[np.float64]:
        """From the first output. A single score is that of the second of two classes."""
        require_finite(outputs)
        scores = next(iter(outputs.values())).astype(np.float64).ravel()
        if scores.size == 1:
            scores = np.append(0 if self.spec.softmax else 1 - scores, scores)
        if self.spec.softmax:
            scores = np.exp(scores - scores.max())
            scores /= scores.sum()
        return scores

    def distance(self, expected: Predictions, got: Predictions) -> float:
        """The share of the listed probability that moved, so a near tie may change order freely."""
        wanted = {(p.index, p.label): p.score for p in expected}
        shared = sum(min(p.score, wanted.get((p.index, p.label), 0.0)) for p in got)
        listed = max(sum(wanted.values()), sum(p.score for p in got))
        return 1 - shared / listed if listed > 0 else 1.0

    def agreement(self, old: Predictions, new: Predictions) -> float | None:
        return float(old[0].label == new[0].label)

    def counterparts(self, old: Predictions, new: Predictions) -> list[tuple[str, str]]:
        return [(old[0].label, new[0].label)]

    def signals(self, answer: Predictions) -> Signals:
        return Signals((answer[0].index, answer[0].score))
