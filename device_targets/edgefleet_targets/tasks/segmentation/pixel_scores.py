"""Reads a semantic model's output: a score for each class in each cell, or only the best class."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefleet_common.errors import ModelError
from edgefleet_targets.tasks import require_finite
from edgefleet_targets.tasks.masks import Indices
from edgefleet_targets.tasks.segmentation.runs import Classes

MOST_CLASSES = 4096
BLOCK_ROWS = 16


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

    def lead(self, cells: Indices, a: Classes, b: Classes) -> NDArray[Any]:
        if self.count is None:
            own = self.best.ravel()[cells]
            return np.asarray((own == a).astype(np.float32) - (own == b))
        first, step = cells * self._steps[0], self._steps[1]
        scores = [self._flat[first + it.astype(np.int64) * step] for it in (a, b)]
        return np.asarray(scores[0] - scores[1])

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
        return np.asarray(np.rint(values) if values.dtype.kind == "f" else values, np.uint16)

    def _best_plane(self, values: NDArray[np.float32]) -> Classes:
        """Ten times as quick as `argmax`, which would transpose the planes."""
        top = values.max(axis=0)
        require_finite({self._name: np.array([top.max(), values.min()])})
        last = len(values) - 1
        ranks = np.arange(last, -1, -1, dtype=np.min_scalar_type(last))[:, None, None]
        return np.asarray(last - ((values == top) * ranks).max(axis=0))

    def _best_in_cell(self, values: NDArray[np.float32]) -> Classes:
        """`argmax` is slow over so few values, so it is spared the blocks that one class rules.

        A class rules some rows of a column if its least score there beats all others' greatest.
        """
        high, wide, count = values.shape
        best = np.empty((high, wide), np.min_scalar_type(count))
        whole = high - high % BLOCK_ROWS
        require_finite({self._name: values[whole:]})
        best[whole:] = values[whole:].argmax(axis=2)
        if whole:
            blocks = values[:whole].reshape(-1, BLOCK_ROWS, wide, count)
            tops, floors = blocks.max(axis=1).ravel(), blocks.min(axis=1).ravel()
            require_finite({self._name: np.array([tops.max(), floors.min()])})
            table, firsts = tops.reshape(-1, count), np.arange(0, len(tops), count)
            winners = table.argmax(axis=1)
            tops[firsts + winners] = -np.inf
            is_open = floors[firsts + winners] <= tops[firsts + table.argmax(axis=1)]
            found = best[:whole].reshape(-1, BLOCK_ROWS, wide)
            found[:] = winners.reshape(-1, 1, wide)
            block, column = np.divmod(is_open.nonzero()[0], wide)
            found[block, :, column] = blocks[block, :, column].argmax(axis=2)
        return best
