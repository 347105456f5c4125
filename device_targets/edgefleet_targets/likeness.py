"""How alike two pictures are, from a fingerprint of each. No model plays a part."""

import numpy as np
from numpy.typing import NDArray

from edgefleet_targets.preprocess import Frame
from edgefleet_targets.preprocess.preprocessor import resized_rgb

SIDE = 16
NOISE = 3  # Levels of 255, that a cell may differ by in any case.
SHARE_OF_CONTRAST = 0.3
SAME_SCENE = 0.5  # In deviations of each picture's own cells.


def fingerprint(frame: Frame) -> bytes:
    """A tiny grey copy. It shows something of the picture, so it is as private."""
    return bytes(np.rint(resized_rgb(frame, SIDE, SIDE).mean(axis=2)).astype(np.uint8))


def duplicates(own: bytes, others: bytes) -> NDArray[np.bool_]:
    """Which of the joined fingerprints differ from this one in no part, but for noise."""
    cells, rows = _cells(own), _cells(others)
    alike: NDArray[np.bool_] = np.abs(rows - cells).max(axis=1) <= max(
        NOISE, SHARE_OF_CONTRAST * float(cells.std())
    )
    return alike


def same_scene(own: bytes, others: bytes) -> NDArray[np.bool_]:
    """Which of them show much the same in every part, perhaps in another light, or are duplicates.

    A likeness of the whole would make one scene of all that a fixed camera ever sees.
    """
    cells, rows = (
        (it - it.mean(axis=1, keepdims=True)) / (it.std(axis=1, keepdims=True) + 1e-6)
        for it in (_cells(own), _cells(others))
    )
    is_near = np.abs(rows - cells).max(axis=1) <= SAME_SCENE
    alike: NDArray[np.bool_] = is_near | duplicates(own, others)
    return alike


def _cells(joined: bytes) -> NDArray[np.float32]:
    return np.frombuffer(joined, np.uint8).reshape(-1, SIDE * SIDE).astype(np.float32)
