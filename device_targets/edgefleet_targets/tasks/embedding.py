"""One vector of unit length. It is the `values` of the answer's only prediction."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgefleet_common.errors import ModelError
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import Prediction, Predictions, Task, kept_values, require_finite
from edgefleet_targets.tensors import Tensors

POOLED_OUTPUT = "sentence_embedding"  # As Sentence Transformers names it, after the tokens' own.
SHOWN_VALUES = 6


class Embedding(Task):
    reply_key = "embedding"
    columns = ("Embedding",)

    def decode(self, outputs: Tensors, geometry: Geometry | None) -> list[Prediction]:
        vector = self.vector(outputs)
        values = tuple(vector.round(7).tolist())
        return [Prediction(0, "embedding", 1.0, shape=vector.shape, values=values)]

    def vector(self, outputs: Tensors) -> NDArray[np.float64]:
        require_finite(outputs)
        name = POOLED_OUTPUT if POOLED_OUTPUT in outputs else next(iter(outputs))
        value = outputs[name].astype(np.float64)
        if value.ndim == 3:
            value = value[:, 0] if self.spec.pooling == "cls" else value.mean(axis=1)
        if value.squeeze().ndim != 1:
            raise ModelError(f"The output {name!r} {list(value.shape)} is not one vector.")
        if not (length := float(np.linalg.norm(value))):
            raise ModelError(f"The output {name!r} is all zeros.")
        return value.ravel() / length

    def distance(self, expected: Predictions, got: Predictions) -> float:
        """One minus the cosine."""
        if not expected or [p.shape for p in expected] != [p.shape for p in got]:
            return 1.0
        a, b = np.array(kept_values(expected[0])), np.array(kept_values(got[0]))
        lengths = np.linalg.norm(a) * np.linalg.norm(b)
        return float(np.clip(1 - a @ b / lengths, 0, 1)) if lengths else 1.0

    def reply(self, answer: Predictions) -> object:
        return answer[0].values

    def read_reply(self, reply: object) -> Predictions:
        values = msgspec.convert(reply, tuple[float, ...])
        return [Prediction(0, "embedding", 1.0, shape=(len(values),), values=values)]

    def cells(self, prediction: Prediction) -> tuple[str, ...]:
        values = prediction.values or ()
        first = " ".join(f"{value:.3f}" for value in values[:SHOWN_VALUES])
        return (f"{first} ... ({len(values)} values)",)
