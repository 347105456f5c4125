"""What a model's outputs mean, and when two answers count as the same."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import msgspec

from device_targets.errors import ModelError
from device_targets.tensors import Tensors

if TYPE_CHECKING:
    from device_targets.preprocess import Geometry

DECODER_PLUGINS = "edgefleet.decoders"


class Prediction(msgspec.Struct, frozen=True, omit_defaults=True):
    index: int
    label: str
    score: float
    box: tuple[float, float, float, float] | None = None  # x1, y1, x2, y2 in the upright original.
    shape: tuple[int, ...] | None = None  # Of a plain tensor,
    values: tuple[float, ...] | None = None  # and its elements, row by row.


class OutputSpec(msgspec.Struct, frozen=True, kw_only=True):
    """How to read the outputs."""

    softmax: bool = True  # False when the model already gives probabilities.
    top_k: int = 5
    decoder: str | None = None
    score_threshold: float = 0.25
    iou_threshold: float = 0.45
    max_detections: int = 300
    pooling: str | None = None  # How tokens become one embedding: mean or cls.


class Task(Protocol):
    def decode(self, outputs: Tensors, geometry: "Geometry | None") -> list[Prediction]:
        """Best first. Raises ModelError if the outputs are not finite."""
        ...

    def distance(self, expected: Sequence[Prediction], got: Sequence[Prediction]) -> float:
        """0 for the same answer, up to 1 for an unrelated one."""
        ...


def require_finite(outputs: Tensors) -> None:
    import numpy as np  # On use, as in `tensors`.

    for name, value in outputs.items():
        if not np.isfinite(value).all():
            raise ModelError(f"The model's output {name!r} holds NaN or infinity.")


def label_of(index: int, labels: Sequence[str]) -> str:
    return labels[index] if 0 <= index < len(labels) else str(index)
