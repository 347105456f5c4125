"""Masks as COCO's compressed run lengths. No function here needs a whole picture in memory.

A mask's pixels are numbered down each column in turn. Its *edges* are the numbers at which its
runs of set pixels begin and end, in ascending order.
"""

import numpy as np
from numpy.typing import NDArray

from edgefleet_targets.tasks import Mask

Indices = NDArray[np.int64]

_ZERO, _MORE, _SIGN, _BITS = 48, 0x20, 0x10, 5  # Each character holds five bits of a number.
_LONGEST = 7  # In characters.


def encode(edges: Indices, height: int, width: int) -> Mask:
    runs = np.diff(edges, prepend=0, append=height * width)
    runs = runs[:-1] if len(edges) and not runs[-1] else runs
    numbers = runs.copy()
    numbers[3:] -= runs[1:-2]
    shifted = numbers[:, None] >> (_BITS * np.arange(_LONGEST))
    goes_on = (shifted >= _SIGN) | (shifted < -_SIGN)
    used = np.column_stack([np.ones(len(runs), bool), goes_on[:, :-1]])
    characters = (shifted & 0x1F) + _MORE * goes_on + _ZERO
    return Mask((height, width), characters[used].astype(np.uint8).tobytes().decode())


def edges_of(mask: Mask) -> Indices:
    """Raises ValueError if the counts do not describe a picture of the mask's size."""
    codes = np.frombuffer(mask.counts.encode(), np.uint8).astype(np.int64) - _ZERO
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] & _MORE:
        raise ValueError("a mask's counts are not COCO's compressed run lengths")
    last = np.flatnonzero(codes & _MORE == 0)
    first = np.append(0, last[:-1] + 1)
    codes[last] -= 2 * (codes[last] & _SIGN) - _MORE
    places = np.arange(len(codes)) - np.repeat(first, last - first + 1)
    runs = np.add.reduceat((codes - _MORE) << (_BITS * places), first)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    if runs.min() < 0 or runs.sum() != mask.size[0] * mask.size[1]:
        raise ValueError("a mask's counts do not add up to its size")
    edges: Indices = runs.cumsum()[: len(runs) // 2 * 2]
    return edges


def from_pixels(pixels: NDArray[np.bool_]) -> Mask:
    changes = np.diff(pixels.ravel(order="F"), prepend=False, append=False)
    return encode(np.flatnonzero(changes), *pixels.shape)


def sampled(mask: Mask, rows: Indices, columns: Indices) -> NDArray[np.bool_]:
    """Whether the pixel at each of these rows and columns is set. None is, outside the mask."""
    height, width = mask.size
    numbers = (columns[:, None] * height + rows).astype(np.int64)
    is_set = (np.searchsorted(edges_of(mask), numbers, "right") & 1).astype(bool).T
    inside = ((rows >= 0) & (rows < height))[:, None] & (columns >= 0) & (columns < width)
    return np.asarray(is_set & inside)


def area(mask: Mask) -> int:
    edges = edges_of(mask)
    return int(edges[1::2].sum() - edges[::2].sum())
