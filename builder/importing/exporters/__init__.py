"""One module for each kind of source. They run in their framework's environment, without Edgefleet.

Each has `export(request)`, which writes MODEL and returns the framework's own inputs and outputs.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

MODEL = Path("made", "model.onnx")
OPSET = 18
USUAL_SIDE = 224

Probe = tuple[list[Any], list[Any]]  # Inputs and outputs, each in the order of the export's.


@dataclass(frozen=True)
class Request:
    source: str
    size: list[int] | None
    allow_pickle: bool


class UnsuitableError(Exception):
    """Its message is written for the user."""


def noise(shape: tuple[int | None, ...], dtype: str, request: Request, batch: int) -> NDArray[Any]:
    """An open size is the batch if it comes first, and otherwise a side of the picture."""
    sides = iter(request.size or ())
    sizes = [size or (next(sides, USUAL_SIDE) if at else batch) for at, size in enumerate(shape)]
    values = np.random.RandomState(batch).random_sample(sizes)
    # An integer may be an index or a mask, for which only 0 and 1 are surely valid.
    return np.asarray(values if dtype.startswith("float") else values > 0.5, dtype)
