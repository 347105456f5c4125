"""Masks as COCO's compressed run lengths. Working on them needs no whole picture in memory.

A mask's pixels are numbered down each column in turn. Its *edges* are the numbers at which its
runs of set pixels begin and end, in ascending order.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefleet_targets.preprocess.frames import MAX_PIXELS
from edgefleet_targets.tasks import Mask, Prediction

Indices = NDArray[np.int64]
Size = tuple[int, int]  # Height and width.

BOX_SKETCH, PICTURE_SKETCH = (8, 8), (24, 24)  # In cells.
_ZERO, _MORE, _SIGN, _BITS = 48, 0x20, 0x10, 5  # Each character holds five bits of a number.


def encode(edges: Indices, size: Size) -> Mask:
    from edgefleet_targets.tasks import _native  # On use: most models have no masks.

    return Mask(size, _native.encode(np.ascontiguousarray(edges, np.int64), size[0] * size[1]))


@lru_cache(maxsize=64)  # Two answers are compared mask by mask.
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
    return edges_of_runs(runs, mask.size)


def edges_of_runs(runs: Indices, size: Size) -> Indices:
    """Takes the lengths of the clear and the set runs in turn. Raises ValueError."""
    if size[0] * size[1] > MAX_PIXELS:
        raise ValueError("a mask is larger than any picture")
    if min(size) < 1 or runs.min(initial=0) < 0 or runs.sum() != size[0] * size[1]:
        raise ValueError("a mask's counts do not add up to its size")
    edges: Indices = runs.cumsum()[: len(runs) // 2 * 2]
    edges.flags.writeable = False
    return edges


def is_valid(mask: Mask) -> bool:
    try:
        edges_of(mask)
    except ValueError:
        return False
    return True


def from_pixels(pixels: NDArray[np.bool_]) -> Mask:
    changes = np.diff(pixels.ravel(order="F"), prepend=False, append=False)
    return encode(np.flatnonzero(changes), (pixels.shape[0], pixels.shape[1]))


def sampled(mask: Mask, rows: Indices, columns: Indices) -> NDArray[np.bool_]:
    """Whether the pixel at each of these rows and columns is set. None is, outside the mask."""
    height, width = mask.size
    is_set = covers(edges_of(mask), columns[:, None] * height + rows).T
    inside = ((rows >= 0) & (rows < height))[:, None] & (columns >= 0) & (columns < width)
    return np.asarray(is_set & inside)


def covers(edges: Indices, numbers: Indices) -> NDArray[np.bool_]:
    return np.asarray(np.searchsorted(edges, numbers, "right") & 1, bool)


def resized(mask: Mask, size: Size, box: Sequence[float] | None = None) -> Mask:
    """The mask, or its part under a box of x1, y1, x2, y2, at another size."""
    if box is None and mask.size == size:
        return mask
    left, top, right, bottom = box or (0, 0, mask.size[1], mask.size[0])
    rows, columns = (
        np.floor(start + (np.arange(count) + 0.5) * (end - start) / count).astype(np.int64)
        for start, end, count in ((top, bottom, size[0]), (left, right, size[1]))
    )
    return from_pixels(sampled(mask, rows, columns))


def least_size(masks: Sequence[Mask]) -> Size:
    """At which they are compared. None then grows, whatever size a caller's mask claims."""
    high, wide = (min((it.size[axis] for it in masks), default=1) for axis in (0, 1))
    return high, wide


def sketch(prediction: Prediction) -> Mask | None:
    """A mask too coarse to show who or what exactly is there: of its box, or of the picture."""
    if (mask := prediction.mask) is None or mask.size in (BOX_SKETCH, PICTURE_SKETCH):
        return mask
    if prediction.box:
        return resized(mask, BOX_SKETCH, prediction.box)
    if area(coarse := resized(mask, PICTURE_SKETCH)) or not len(edges := edges_of(mask)):
        return coarse
    column, row = divmod(
        int(edges[len(edges) // 4 * 2]), mask.size[0]
    )  # A small thing gets a cell.
    high, wide = PICTURE_SKETCH
    cell = column * wide // mask.size[1] * high + row * high // mask.size[0]
    return encode(np.array([cell, cell + 1]), PICTURE_SKETCH)


def area(mask: Mask) -> int:
    edges = edges_of(mask)
    return int(edges[1::2].sum() - edges[::2].sum())


def bounds(mask: Mask) -> tuple[float, float, float, float] | None:
    """The x1, y1, x2, y2 around its pixels. None if it has none."""
    runs = edges_of(mask).reshape(-1, 2)
    if not len(runs := runs[runs[:, 1] > runs[:, 0]]):
        return None
    columns, rows = np.divmod(runs - [0, 1], mask.size[0])
    rows[columns[:, 0] < columns[:, 1]] = 0, mask.size[0] - 1  # It goes on in the next column.
    return float(columns.min()), float(rows.min()), float(columns.max() + 1), float(rows.max() + 1)


def shared_area(a: Mask, b: Mask) -> int:
    """Of two masks of one size."""
    edges, depth = _overlaid([a, b])
    return int((edges[1:] - edges[:-1])[depth[:-1] == 2].sum())


def union(masks: Sequence[Mask]) -> Mask:
    edges, depth = _overlaid(masks)
    is_set = depth > 0
    return encode(_joined(edges[is_set != np.append(False, is_set[:-1])]), masks[0].size)


def placed(mask: Mask, x: int, y: int, size: Size) -> Mask:
    """The mask of a part of a picture, as one of the whole. The part begins at x and y."""
    height, width = mask.size
    edges, seams = edges_of(mask), np.arange(1, width) * height
    cuts = seams[covers(edges, seams) & covers(edges, seams - 1)]  # A run that goes on is split.
    edges = np.sort(np.concatenate([edges, cuts, cuts]))
    columns = (edges[::2] // height).repeat(2)
    return encode(_joined(edges + columns * (size[0] - height) + x * size[0] + y), size)


def _overlaid(masks: Sequence[Mask]) -> tuple[Indices, NDArray[Any]]:
    """The edges of all in order, and how many masks cover the pixels after each."""
    edges = np.concatenate([edges_of(it) for it in masks])
    order = np.argsort(edges, kind="stable")
    return edges[order], (1 - 2 * (order & 1)).cumsum()


def _joined(edges: Indices) -> Indices:
    """Joins the runs that touch."""
    values, counts = np.unique(edges, return_counts=True)
    return np.asarray(values[counts % 2 == 1])
