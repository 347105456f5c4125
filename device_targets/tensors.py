"""Descriptions of a model's inputs and outputs that need no runtime."""

from typing import Any

import msgspec
from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]


class Quantisation(msgspec.Struct, frozen=True):
    """real = (stored - zero_point) * scale"""

    scale: float
    zero_point: int


class TensorInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    shape: tuple[int, ...]  # -1 marks an open dimension.
    dtype: str  # As NumPy spells it.
    quantisation: Quantisation | None = None
