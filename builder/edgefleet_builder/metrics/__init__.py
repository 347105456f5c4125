"""Metrics, which compare an artifact with the source model in points from 0 to 100."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tensors import Tensors

Z95 = 1.96

Observation = NDArray[Any]
Pairs = Iterable[tuple[Observation, Observation]]  # The source's and the artifact's, by sample.


@dataclass(frozen=True)
class Score:
    """An artifact's score, with the source model's as `reference`."""

    score: float
    reference: float
    agreement: float
    interval: tuple[float, float]  # The paired 95% confidence interval of the drop.
    note: str = ""  # The same in the task's own units, for the report.

    @property
    def drop(self) -> float:
        return round(self.reference - self.score, 9)


class Metric(Protocol):
    name: str
    budget: float  # The drop that is allowed.
    labelled: bool

    def observe(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        """Reduces one sample's outputs to what `score` needs."""
        ...

    def trace(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        """Reduces one sample's outputs to what `error` and `forecast` need."""
        ...

    def error(self, pairs: Pairs) -> float:
        """Returns a smooth measure of difference, without labels.

        It roughly adds up over layers.
        """
        ...

    def forecast(self, pairs: Pairs) -> float:
        """Estimates the drop on other data, from far fewer samples than `score` would need."""
        ...

    def score(self, pairs: Pairs) -> Score:
        """Scores the artifact. `pairs` covers the evaluation data, in its order."""
        ...


def paired_interval(worse: int, better: int, samples: int) -> tuple[float, float]:
    """Returns the 95% interval of a difference of two paired shares, after Agresti and Min.

    It is valid for few samples too.
    """
    b, c, n = worse + 0.5, better + 0.5, samples + 2
    margin = Z95 * ((b + c) - (b - c) ** 2 / n) ** 0.5 / n
    return 100 * max(-1, (b - c) / n - margin), 100 * min(1, (b - c) / n + margin)


def agreement_score(shares: ArrayLike) -> Score:
    """Makes a score from each sample's agreement with the source, which is at most 1."""
    points = 100 * np.asarray(shares, np.float64)
    mean, margin = float(points.mean()), Z95 * float(points.std()) / len(points) ** 0.5
    return Score(mean, 100.0, mean, (max(0, 100 - mean - margin), 100 - mean + margin))
