"""From a model's coarse grid of scores to runs of classes in the upright original.

The scores are interpolated bilinearly, but only where neighbouring cells differ in class. There,
the border lies where the two classes' scores cross. So the work grows with the length of the
borders, and not with the picture's area. A class that wins in neither cell is not looked for.
`native/runs.c` does that work.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgefleet_targets.preprocess.geometry import Axis
from edgefleet_targets.tasks import Mask, masks
from edgefleet_targets.tasks.masks import Indices, Size

NO_CLASS = -1
MOST_RUNS = 50_000  # In one answer. Past that, a coarser grid is read.

Classes = NDArray[Any]


class Span(NamedTuple):
    """Pixels along one axis. The centre of pixel n lies at the cell `n * scale + shift`."""

    start: int
    stop: int
    scale: float
    shift: float

    @classmethod
    def seen(cls, axis: Axis, cells: int) -> "Span":
        """The pixels that the model saw, where its input is divided into `cells`."""
        ratio, zoom = axis.resized / axis.source, cells / axis.output
        start, stop = (
            math.ceil(it / ratio - 0.5) for it in (axis.visible.start, axis.visible.stop)
        )
        return cls(start, stop, ratio * zoom, (ratio / 2 + axis.offset) * zoom - 0.5)

    def within(self, start: float, stop: float) -> "Span":
        low, high = max(self.start, math.ceil(start)), min(self.stop, math.ceil(stop))
        return Span(low, high, self.scale, self.shift)

    def cells(self, count: int) -> slice:
        """Those of `count` that its pixels lie between."""
        first, last = (it * self.scale + self.shift for it in (self.start, self.stop - 1))
        first = min(max(math.floor(first), 0), count - 1)
        return slice(first, max(min(math.ceil(last), count - 1), first) + 1)

    def of_cells(self, first: int, step: int = 1) -> "Span":
        """The same pixels, in a grid of every `step`th cell from `first`."""
        return Span(self.start, self.stop, self.scale / step, (self.shift - first) / step)


class ClassRuns(NamedTuple):
    """The class of each pixel, numbered as in a mask. No two runs in a row have the same."""

    starts: Indices  # From 0, and then the count of pixels.
    classes: Indices
    size: Size

    @classmethod
    def of(cls, starts: Indices, classes: Classes, size: Size) -> "ClassRuns":
        """Takes ascending starts, of which some may begin an empty run or repeat a class."""
        end = size[0] * size[1]
        starts = np.concatenate([[0], starts, [end]])
        real = (starts[1:] > starts[:-1]).nonzero()[0]
        classes = np.concatenate([[NO_CLASS], classes])[real]
        is_new = np.concatenate([[True], classes[1:] != classes[:-1]])
        return cls(np.concatenate([starts[real[is_new]], [end]]), classes[is_new], size)

    @classmethod
    def of_pixels(cls, pixels: Classes) -> "ClassRuns":
        flat = pixels.ravel(order="F")
        starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
        return cls.of(starts, flat[starts].astype(np.int64), (pixels.shape[0], pixels.shape[1]))

    def mask(self, number: int) -> Mask:
        own = (self.classes == number).nonzero()[0].repeat(2)
        own[1::2] += 1
        return masks.encode(self.starts[own], self.size)

    def by_area(self) -> list[int]:
        """The classes that occur, the largest first."""
        areas = np.bincount(self.classes + 1, self.starts[1:] - self.starts[:-1])[1:]
        found = areas.nonzero()[0]
        return list(found[np.argsort(-areas[found], kind="stable")].tolist())


class Grid(NamedTuple):
    """A model's cells. `native/runs.h` says how the steps lead to a class's score in one."""

    best: NDArray[np.uint16]
    scores: NDArray[np.float32] | None
    steps: tuple[int, int]  # From cell to cell, and from class to class.


def upscale(grid: Grid, y: Span, x: Span, size: Size, most: float = MOST_RUNS) -> ClassRuns:
    """Spreads each cell's best class over the spans' pixels. All others get NO_CLASS."""
    from edgefleet_targets.tasks import _native  # On use: most models have no masks.

    if y.start >= y.stop or x.start >= x.stop:
        return ClassRuns.of(np.zeros(0, np.int64), np.zeros(0, np.int64), size)
    if (step := _step(grid.best, x.stop - x.start, most)) > 1:
        y, x = (
            it.of_cells(min(step, n) // 2, step)
            for it, n in zip((y, x), grid.best.shape, strict=True)
        )
    found = np.frombuffer(_native.upscale(*grid, step, y, x, size), np.int64)
    return ClassRuns(found[::2], found[1:-1:2], size)


def _step(best: Classes, columns: int, most: float) -> int:
    """The step between the cells to read, so that there are no more than about `most` runs."""
    step = 1
    while step < len(best) and len(best) // step * columns > most:
        grid = best[::step, ::step]
        if np.count_nonzero(grid[1:] != grid[:-1]) * columns / grid.shape[1] <= most:
            break
        step += max(1, step // 2)
    return step
