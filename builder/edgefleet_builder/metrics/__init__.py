"""How an artifact is compared with the source model. Every figure is in points, from 0 to 100."""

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
    score: float
    reference: float
    agreement: float
    interval: tuple[float, float]  # Of the drop: paired, at 95%.

    @property
    def drop(self) -> float:
        return round(self.reference - self.score, 9)


class Metric(Protocol):
    name: str
    budget: float  # The drop that is allowed.
    labelled: bool

    def observe(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        """What `score` needs of one sample's outputs."""
        ...

    def trace(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        """What `error` and `forecast` need of them."""
        ...

    def error(self, pairs: Pairs) -> float:
        """A smooth measure of difference, which roughly adds up over layers. It needs no labels."""
        ...

    def forecast(self, pairs: Pairs) -> float:
        """The drop to expect on other data, from far fewer samples than measuring it would take."""
        ...

    def score(self, pairs: Pairs) -> Score:
        """Of the evaluation data, in its order."""
        ...


def paired_interval(worse: int, better: int, samples: int) -> tuple[float, float]:
    """For a difference of two shares, after Agresti and Min. It holds for few samples too."""
    b, c, n = worse + 0.5, better + 0.5, samples + 2
    margin = Z95 * ((b + c) - (b - c) ** 2 / n) ** 0.5 / n
    return 100 * max(-1, (b - c) / n - margin), 100 * min(1, (b - c) / n + margin)


def agreement_score(shares: ArrayLike) -> Score:
    """From each sample's agreement with the source, which is 1 at best."""
    points = 100 * np.asarray(shares, np.float64)
    mean, margin = float(points.mean()), Z95 * float(points.std()) / len(points) ** 0.5
    return Score(mean, 100.0, mean, (max(0, 100 - mean - margin), 100 - mean + margin))
