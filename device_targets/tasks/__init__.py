"""What a model's outputs mean, and when two answers count as the same."""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from device_targets.preprocess import Geometry
from device_targets.tensors import Tensors


class Prediction(msgspec.Struct, frozen=True, omit_defaults=True):
    index: int
    label: str
    score: float


class OutputSpec(msgspec.Struct, frozen=True, kw_only=True):
    """How to read the outputs."""

    softmax: bool = True  # False when the model already gives probabilities.
    top_k: int = 5


class Task(Protocol):
    def decode(self, outputs: Tensors, geometry: Geometry) -> list[Prediction]:
        """Best first. Raises ModelError if the outputs are not finite."""
        ...

    def distance(self, expected: Sequence[Prediction], got: Sequence[Prediction]) -> float:
        """0 for the same answer, up to 1 for an unrelated one."""
        ...
