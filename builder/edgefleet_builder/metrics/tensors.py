"""The metric of embeddings and plain tensors: their mean cosine with the source's."""

import numpy as np

from edgefleet_builder.metrics import Observation, Pairs, Score, agreement_score
from edgefleet_builder.spec import Budget
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import OutputSpec, require_finite
from edgefleet_targets.tasks.embedding import Embedding
from edgefleet_targets.tensors import Tensors

KEPT_VALUES = 4096


class Cosine:
    """The mean cosine with the source's outputs.

    Each sample counts by its worst output, so that a large output cannot hide a ruined one.
    """

    name = "cosine"
    labelled = False

    def __init__(self, budget: Budget) -> None:
        self.budget = 100 * (1 - budget.min_agreement)

    def observe(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        require_finite(outputs)
        rows = np.zeros((len(outputs), KEPT_VALUES), np.float32)
        for row, value in zip(rows, outputs.values(), strict=True):
            picks = np.linspace(0, value.size - 1, min(value.size, KEPT_VALUES), dtype=int)
            row[: len(picks)] = value.ravel()[picks]
        return rows[:, : max(value.size for value in outputs.values())]

    trace = observe

    def error(self, pairs: Pairs) -> float:
        return 100 * (1 - float(np.mean([_agreement(a, b) for a, b in pairs])))

    forecast = error

    def score(self, pairs: Pairs) -> Score:
        return agreement_score([_agreement(a, b) for a, b in pairs])


class EmbeddingCosine(Cosine):
    def __init__(self, output: OutputSpec, budget: Budget) -> None:
        super().__init__(budget)
        self._task = Embedding(output, ())

    def observe(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        return self._task.vector(outputs)[None].astype(np.float32)

    trace = observe


def _agreement(a: Observation, b: Observation) -> float:
    """Returns the worst output's cosine, lowered if the two vectors differ in length.

    Otherwise an output of one number would always agree.
    """
    a, b = a.astype(np.float64), b.astype(np.float64)
    energy = (a * a + b * b).sum(axis=1)
    cosines = np.divide(2 * (a * b).sum(axis=1), energy, np.ones(len(a)), where=energy > 0)
    return float(np.clip(cosines.min(), 0, 1))
