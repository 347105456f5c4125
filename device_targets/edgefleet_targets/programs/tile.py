"""The step `tile`: runs a detector on overlapping tiles, so that small objects stay large enough.

Boxes from two tiles are one object if they coincide where both tiles see the picture. That joins
a box that a tile's edge has cut to the whole one, and keeps a small object inside a large one.
"""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edgefleet_common.errors import ModelError
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.preprocess.frames import Frame, crop_frame
from edgefleet_targets.programs import Item, Step, StepSpec, Stream, read_options
from edgefleet_targets.programs.crop import in_frame
from edgefleet_targets.tasks import Prediction, Predictions, masks
from edgefleet_targets.tasks.boxes import Floats, overlaps
from edgefleet_targets.tasks.oriented import smallest_box

Window = tuple[int, int, int, int]  # x1, y1, x2, y2.
Seen = tuple[Prediction, Window]

MOST_MERGED = 1000  # The best boxes. It bounds the time and memory of merging.
SAME_OBJECT = 0.5  # The overlap of two boxes, within what both their tiles see.
EDGE = 0.01  # Of a tile's side. A box that ends this near to an inner edge was cut by it.
GROWTH = 1.1
LEAST_SIDE = 16


class TileOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    size: int | tuple[int, int] | None = None  # By default, the model's own.
    overlap: Annotated[float, msgspec.Meta(ge=0.05, le=0.75)] = 0.2  # At least this share.
    whole: bool = True  # The whole picture is run too, for objects larger than a tile.
    max_tiles: Annotated[int, msgspec.Meta(ge=2, le=1024)] = 64  # Beyond that, the tiles grow.

    def __post_init__(self) -> None:
        """A constraint on a union with a tuple in it crashes msgspec 0.23, so this checks it."""
        if min(self.tile_size((LEAST_SIDE, LEAST_SIDE))) < LEAST_SIDE:
            raise ValueError(f"a tile's size is at least {LEAST_SIDE} pixels")

    def tile_size(self, own: tuple[int, int]) -> tuple[int, int]:
        return (self.size, self.size) if isinstance(self.size, int) else self.size or own

    def windows(self, own: tuple[int, int], height: int, width: int) -> list[Window]:
        """What the model is run on, for a picture of that size. `own` is the model's size."""
        high, wide = self.tile_size(own)
        while True:
            rows, columns = self._spans(height, high), self._spans(width, wide)
            if len(rows) * len(columns) <= self.max_tiles:
                break
            high, wide = math.ceil(high * GROWTH), math.ceil(wide * GROWTH)
        tiles = [(x1, y1, x2, y2) for y1, y2 in rows for x1, x2 in columns]
        return [*tiles, (0, 0, width, height)] if self.whole and len(tiles) > 1 else tiles

    def _spans(self, length: int, side: int) -> list[tuple[int, int]]:
        """They begin at even pixels, as a camera's colour samples do."""
        if length <= side * GROWTH:
            return [(0, length)]
        steps = math.ceil((length - side) / (side * (1 - self.overlap)))
        starts = [(length - side) * n // steps // 2 * 2 for n in range(steps + 1)]
        return [*((it, it + side) for it in starts[:-1]), (starts[-1], length)]


class Tile(Step):
    """Takes the place of the step `model`."""

    def __init__(self, spec: StepSpec, model: Pipeline) -> None:
        super().__init__(spec, model)
        self._options = read_options(spec, TileOptions)

    def run(self, item: Item, stream: Stream) -> Predictions:
        frame, model, image = item.decoded, self.model, self.model.spec.image
        if not (isinstance(frame, Frame) and image):
            raise ModelError("The step tile needs a model of pictures.")
        whole, own, tuned = (0, 0, frame.width, frame.height), list[Seen](), list[Seen]()
        for window in self._options.windows(image.size, frame.height, frame.width):
            stream.check()
            given = item.prepared if window == whole else model.prepare(crop_frame(frame, window))
            outputs = model.outputs(given)
            found = model.task.decode(outputs, given.geometry)
            own += [(it, window) for it in in_frame(found, frame, window)]
            if item.tuning:
                start = time.perf_counter()
                found = model.task.decode_tuned(outputs, given.geometry, item.tuning)
                tuned += [(it, window) for it in in_frame(found, frame, window)]
                item.tuning_seconds += time.perf_counter() - start
        most = model.spec.output.max_detections
        merged = merge(own, whole)[:most]
        if item.tuning is None:
            return merged
        item.untuned, start = merged, time.perf_counter()
        merged = merge(tuned, whole)[: min(most, item.tuning.top_k or most)]
        item.tuning_seconds += time.perf_counter() - start
        return merged


def merge(seen: Sequence[Seen], picture: Window) -> list[Prediction]:
    """Gives one box for each object, best first."""
    seen = sorted(seen, key=lambda it: -it[0].score)[:MOST_MERGED]
    if not all(it.box for it, _ in seen):
        raise ModelError("The step tile needs a model that gives boxes.")
    boxes = np.array([it.box for it, _ in seen], np.float64).reshape(-1, 4)
    windows = np.array([window for _, window in seen], np.float64).reshape(-1, 4)
    margins = EDGE * np.tile(windows[:, 2:] - windows[:, :2], 2)
    is_cut = ((np.abs(boxes - windows) <= margins) & (windows != picture)).any(axis=1)
    merged = []
    for group in _groups(seen, _same_objects(seen, boxes, windows)):
        pieces = [seen[it][0] for it in group]
        if uncut := [it for it in group if not is_cut[it]]:
            merged.append(replace(seen[uncut[0]][0], score=pieces[0].score))
        else:
            box = np.concatenate([boxes[group, :2].min(axis=0), boxes[group, 2:].max(axis=0)])
            merged.append(replace(_joined(pieces), box=tuple(box.tolist())))
    return merged


def _joined(pieces: Sequence[Prediction]) -> Prediction:
    """Joins the pieces of an object that no tile has seen whole. The best comes first."""
    best = pieces[0]
    if best.mask:
        return replace(best, mask=masks.union([it.mask for it in pieces if it.mask]))
    if best.keypoints:  # Each from the tile that is surest of it.
        sightings = zip(*(it.keypoints or () for it in pieces), strict=True)
        return replace(best, keypoints=tuple(max(it, key=lambda at: at[2]) for it in sightings))
    if best.corners and len(pieces) > 1:
        around = smallest_box(np.array([at for it in pieces for at in it.corners or ()]))
        return replace(best, corners=tuple(map(tuple, around.round(2).tolist())))
    return best


def _same_objects(seen: Sequence[Seen], boxes: Floats, windows: Floats) -> list[tuple[int, int]]:
    """Pairs the boxes that different tiles have of one object, the most alike first."""
    classes = np.array([it.index for it, _ in seen])
    may_be = (overlaps(boxes, boxes) > 0) & (classes[:, None] == classes)
    a, b = np.nonzero(np.triu(may_be, 1))
    shared = _clipped(windows[a], windows[b])
    first, second = _clipped(boxes[a], shared), _clipped(boxes[b], shared)
    common = _areas(_clipped(first, second))
    alike = common / np.maximum(_areas(first) + _areas(second) - common, 1e-9)
    order = np.argsort(-alike, kind="stable")[: int((alike > SAME_OBJECT).sum())]
    return list(zip(a[order].tolist(), b[order].tolist(), strict=True))


def _groups(seen: Sequence[Seen], pairs: Sequence[tuple[int, int]]) -> Iterator[list[int]]:
    """Joins the pairs. Two boxes of one tile stay apart, because the model has told them apart."""
    groups = [[place] for place in range(len(seen))]
    for a, b in pairs:
        if {seen[it][1] for it in groups[a]}.isdisjoint(seen[it][1] for it in groups[b]):
            for place in (joined := sorted(groups[a] + groups[b])):
                groups[place] = joined
    return (group for place, group in enumerate(groups) if group[0] == place)


def _clipped(boxes: Floats, limits: Floats) -> Floats:
    return boxes.clip(np.tile(limits[:, :2], 2), np.tile(limits[:, 2:], 2))


def _areas(boxes: Floats) -> NDArray[np.float64]:
    areas: NDArray[np.float64] = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
    return areas
