"""Finds the few fingerprints that may be like a new one, among any number. No I/O.

A sketch says on which side of 128 planes a fingerprint lies. Two that are well correlated differ
in few of those bits.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgefleet_targets.likeness import NOISE, SIDE

BITS = 128
_PLANES = np.random.default_rng(0).standard_normal((SIDE * SIDE, BITS), np.float32)
_ONES = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).sum(axis=1, dtype=np.uint8)


class Sketches:
    """The sketches of one model's samples, by their numbers."""

    def __init__(self) -> None:
        self.through = 0  # The highest number that was added.
        self._numbers: NDArray[np.int64] = np.empty(0, np.int64)
        self._bytes: NDArray[np.uint8] = np.empty((BITS // 8, 0), np.uint8)

    def add(self, numbers: Sequence[int], fingerprints: bytes) -> None:
        self._numbers = np.concatenate([self._numbers, numbers])
        self._bytes = np.concatenate([self._bytes, _sketch(fingerprints).T], axis=1)
        self.through = max(self.through, *numbers)

    def keep_only(self, numbers: Sequence[int]) -> None:
        kept = np.isin(self._numbers, numbers)
        self._numbers, self._bytes = self._numbers[kept], self._bytes[:, kept]

    def nearest(self, fingerprint: bytes, most: int) -> list[int]:
        """Returns the numbers of the nearest. Among equals, it takes the newest."""
        if len(self._numbers) <= most:
            return list(map(int, self._numbers))
        apart = np.zeros(len(self._numbers), np.uint8)
        for row, own in zip(self._bytes, _sketch(fingerprint)[0], strict=True):
            apart += _ONES.take(row ^ own)
        order = (apart.astype(np.int64) << 32) - self._numbers
        return list(map(int, self._numbers[np.argpartition(order, most)[:most]]))


def centred(fingerprints: bytes) -> NDArray[np.float32]:
    cells = np.frombuffer(fingerprints, np.uint8).reshape(-1, SIDE * SIDE).astype(np.float32)
    rows: NDArray[np.float32] = cells - cells.mean(axis=1, keepdims=True)
    return rows


def _sketch(fingerprints: bytes) -> NDArray[np.uint8]:
    rows = centred(fingerprints)
    # A blank picture has only noise to lie on either side of a plane. All those get one sketch.
    has_pattern = rows.std(axis=1, keepdims=True) > NOISE / 2
    return np.packbits((rows @ _PLANES > 0) & has_pattern, axis=1)
