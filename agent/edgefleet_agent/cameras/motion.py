"""Tells whether a frame differs from the last that the model saw, by their thumbnails."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgefleet_agent.cameras.pixels import as_rgb
from edgefleet_targets.preprocess import Frame
from edgefleet_targets.tracking.tracker import Box

CELLS = 128  # Along the longer side. Averaging over a cell hides a sensor's noise.
FINE_PIXELS = 4  # A cell's side under tiles, which are there for small things.
LEVELS = 12  # Of 255, by which a colour of a cell must change.
# What is tracked may fidget. A box that moves by a twentieth of its size changes about this share
# of its cells, and a crossing needs three times as much.
FIDGET = 0.1
BORDER = 0.05  # Of a box's size. Hands and shadows just outside it count as its own.


class Motion:
    def __init__(self) -> None:
        self._seen: NDArray[np.int16] | None = None
        self._shape = (0, 0), False

    def has_moved(self, frame: Frame, tracked: Sequence[Box] | None, *, fine: bool = False) -> bool:
        """Whether the model must see the frame. Without `tracked`, it must in any case."""
        size = frame.width, frame.height
        cells = as_rgb(frame, max(CELLS, max(size) // FINE_PIXELS * fine)).astype(np.int16)
        if tracked is not None and self._seen is not None and (size, fine) == self._shape:
            change = np.abs(cells - self._seen)
            changed = (
                np.maximum(np.maximum(change[..., 0], change[..., 1]), change[..., 2]) > LEVELS
            )
            if not _is_movement(changed, tracked, cells.shape[1] / frame.width):
                return False
        self._seen, self._shape = cells, (size, fine)
        return True


def _is_movement(changed: NDArray[np.bool_], tracked: Sequence[Box], scale: float) -> bool:
    elsewhere = changed.copy()
    for x1, y1, x2, y2 in tracked:
        area = _cells(y1, y2, scale), _cells(x1, x2, scale)
        if np.count_nonzero(inside := changed[area]) > FIDGET * inside.size:
            return True
        elsewhere[area] = False
    return bool(elsewhere.any())


def _cells(start: float, end: float, scale: float) -> slice:
    border = BORDER * (end - start)
    return slice(max(0, int((start - border) * scale)), max(0, int((end + border) * scale) + 1))
