"""Outputs as they are: one prediction for each, in the model's order.

Its label is the output's name, and its index and score are those of the largest element.
"""

import numpy as np

from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import Prediction, Predictions, Task, kept_values, require_finite
from edgefleet_targets.tensors import Tensors


class PlainTensors(Task):
    columns = ("Label", "Score", "Shape")

    def decode(self, outputs: Tensors, geometry: Geometry | None) -> list[Prediction]:
        require_finite(outputs)
        predictions = []
        for name, value in outputs.items():
            flat = value.astype(np.float64).ravel()
            index, score = (int(flat.argmax()), float(flat.max())) if flat.size else (0, 0.0)
            predictions.append(
                Prediction(index, name, score, shape=value.shape, values=tuple(flat.tolist()))
            )
        return predictions

    def distance(self, expected: Predictions, got: Predictions) -> float:
        """The relative error of the output that differs most."""
        if [(p.label, p.shape) for p in expected] != [(p.label, p.shape) for p in got]:
            return 1.0
        return max(map(_relative_error, expected, got), default=0.0)

    def agreement(self, old: Predictions, new: Predictions) -> float | None:
        """Compares the outputs that both have. One that was added does not count."""
        known = {it.label for it in old}
        return 1 - self.distance(old, [it for it in new if it.label in known])

    def cells(self, prediction: Prediction) -> tuple[str, ...]:
        return *super().cells(prediction), " ".join(map(str, prediction.shape or ()))


def _relative_error(expected: Prediction, got: Prediction) -> float:
    a, b = np.array(kept_values(expected)), np.array(kept_values(got))
    size = max(float(np.linalg.norm(a)), float(np.linalg.norm(b)))
    return min(1.0, float(np.linalg.norm(a - b)) / size) if size else 0.0
