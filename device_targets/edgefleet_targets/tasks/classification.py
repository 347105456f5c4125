"""One score for each class. They add up to 1 or, for a multi-label model, are independent."""

import numpy as np
from numpy.typing import NDArray

from edgefleet_common.errors import ModelError
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import Prediction, Predictions, Signals, Task, label_of, require_finite
from edgefleet_targets.tensors import Tensors

LEAST_WEIGHT = 0.5  # Independent scores may all be near 0, and then their ratios are only noise.


class Classification(Task):
    has_classes = labels_name_the_output = True

    @property
    def threshold(self) -> float:
        return self.spec.score_threshold if self.spec.multi_label else 0.0

    @property
    def has_boxes(self) -> bool:
        return False

    @property
    def most_listed(self) -> int | None:
        return None if self.spec.multi_label else self.spec.top_k

    def decode(self, outputs: Tensors, geometry: Geometry | None) -> list[Prediction]:
        """The `top_k` best, and of a multi-label model any others above the threshold."""
        scores = self.probabilities(outputs)
        if self.labels and len(self.labels) != scores.size:
            raise ModelError(f"The model gave {scores.size} scores for {len(self.labels)} labels.")
        found = int((scores > self.threshold).sum()) if self.spec.multi_label else 0
        best = np.argsort(-scores, kind="stable")[: max(self.spec.top_k, found)].tolist()
        return [Prediction(i, label_of(i, self.labels), round(float(scores[i]), 6)) for i in best]

    def probabilities(self, outputs: Tensors) -> NDArray[np.float64]:
        """Reads the first output. Unless multi-label, a lone score is that of class 1 of two."""
        require_finite(outputs)
        scores = next(iter(outputs.values())).astype(np.float64).ravel()
        if self.spec.multi_label:
            return np.exp(-np.logaddexp(0, -scores)) if self.spec.softmax else scores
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
        if self.spec.multi_label:
            return (listed - shared) / max(listed, LEAST_WEIGHT)
        return 1 - shared / listed if listed > 0 else 1.0

    def agreement(self, old: Predictions, new: Predictions) -> float | None:
        """The F1 of the labels that were found. With one in each answer, that is 1 or 0."""
        before, after = set(self._found(old)), set(self._found(new))
        return 2 * len(before & after) / (len(before) + len(after)) if before or after else None

    def paired_labels(self, old: Predictions, new: Predictions) -> list[tuple[str, str]]:
        """Pairs labels by rank, where each answer has as many but not the same ones."""
        before, after = self._found(old), self._found(new)
        if len(before) == len(after) and set(before) != set(after):
            return list(zip(before, after, strict=True))
        return [(label, label) for label in before if label in after]

    def signals(self, answer: Predictions) -> Signals:
        found = len(self._found(answer))
        best = (answer[0].index, answer[0].score) if found else None
        return Signals(best, found if self.spec.multi_label else None)

    def sureness(self, answer: Predictions) -> float | None:
        """Of independent scores, that of the label which is most in doubt, present or not."""
        if self.spec.multi_label:
            return min((max(it.score, 1 - it.score) for it in answer), default=None)
        return super().sureness(answer)

    def _found(self, answer: Predictions) -> list[str]:
        if self.spec.multi_label:
            return [it.label for it in answer if it.score > self.threshold]
        return [it.label for it in answer[:1]]
