"""Reads a semantic model's output: a score for each class in each cell, or only the best class."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefleet_common.errors import ModelError
from edgefleet_targets.tasks import require_finite
from edgefleet_targets.tasks.masks import Indices
from edgefleet_targets.tasks.segmentation.runs import Classes, Grid

MOST_CLASSES = 4096


class PixelScores:
    """One sample's output. A lone score is that of class 1 of two."""

    def __init__(self, name: str, output: NDArray[Any], layout: str, *, logits: bool) -> None:
        self._name, self._logits = name, logits
        if output.ndim not in (3, 4) or len(output) != 1 or not output.size:
            raise ModelError(f"The output {name!r} {list(output.shape)} is not a map of pixels.")
        self.count: int | None = None  # Of classes, where the output shows it.
        if layout == "classes":
            self.best = self._classes(output[0])
            return
        values = np.ascontiguousarray(output[0], np.float32)
        if values.ndim == 2 or values.shape[0 if layout == "nchw" else 2] == 1:
            lone = values if values.ndim == 2 else values.squeeze(0 if layout == "nchw" else 2)
            values, layout = np.stack([np.zeros_like(lone) if logits else 1 - lone, lone]), "nchw"
        self.best = self._best_plane(values) if layout == "nchw" else self._best_in_cell(values)
        self._flat, self.count = values.ravel(), values.size // self.best.size
        self._steps = (1, self.best.size) if layout == "nchw" else (self.count, 1)

    @property
    def grid(self) -> Grid:
        if self.count is None:
            return Grid(self.best, None, (0, 0))
        return Grid(self.best, self._flat, self._steps)

    def probabilities(self, cells: Indices) -> NDArray[np.float32]:
        """A row for each of the cells, which are numbered row by row."""
        assert self.count is not None
        rows = self._flat[cells[:, None] * self._steps[0] + np.arange(self.count) * self._steps[1]]
        if self._logits:
            rows = np.exp(rows - rows.max(axis=1, keepdims=True))
            rows /= rows.sum(axis=1, keepdims=True)
        return np.asarray(rows)

    def _classes(self, values: NDArray[Any]) -> Classes:
        if values.ndim == 3 and 1 in (values.shape[0], values.shape[2]):
            values = values[0] if len(values) == 1 else values[..., 0]
        low, high = values.min(), values.max()
        require_finite({self._name: np.array([low, high])})
        if values.ndim != 2 or low < -0.5 or high > MOST_CLASSES:
            raise ModelError(f"The output {self._name!r} does not hold a class for each pixel.")
        return np.ascontiguousarray(
            np.rint(values) if values.dtype.kind == "f" else values, np.uint16
        )

    def _best_plane(self, values: NDArray[np.float32]) -> Classes:
        """Ten times as quick as `argmax`, which would transpose the planes."""
        top = values.max(axis=0)
        require_finite({self._name: np.array([top.max(), values.min()])})
        last = len(values) - 1
        ranks = np.arange(last, -1, -1, dtype=np.min_scalar_type(last))[:, None, None]
        return np.asarray(last - ((values == top) * ranks).max(axis=0), np.uint16)

    def _best_in_cell(self, values: NDArray[np.float32]) -> Classes:
        from edgefleet_targets.tasks import _native  # On use: most models have no masks.

        best = np.empty(values.shape[:2], np.uint16)
        if not _native.best_classes(values, best):
            require_finite({self._name: values})
        return best
