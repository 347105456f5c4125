"""What an annotation holds beside its box. Places are shares of the picture's width and height."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from edgefleet_common.errors import InputError
from edgefleet_targets.tasks import Mask, masks

Point = tuple[float, float]
Window = tuple[float, float, float, float]  # x1, y1, x2, y2.
ShapeKind = Literal["mask", "keypoints", "corners"]

WHOLE: Window = (0.0, 0.0, 1.0, 1.0)
SAME_SHAPE = 0.03  # Of the ratio of width to height.
HOW_TO_GIVE: dict[ShapeKind, str] = {
    "mask": "Label with polygons or masks, and export as COCO or as YOLO segmentation.",
    "keypoints": "Export as COCO keypoints, or as YOLO with kpt_shape in its data.yaml.",
    "corners": "Label with rotated boxes or polygons, and export as YOLO's oriented boxes.",
}


@dataclass(frozen=True, slots=True)
class RunLengths:
    """A mask as COCO's RLE."""

    size: tuple[int, int]  # Height and width.
    counts: str | tuple[int, ...]  # Compressed, or not.
    window: Window = WHOLE  # The part of it that the sample shows, if that is a tile.

    def mask(self) -> Mask:
        try:
            if isinstance(self.counts, str):
                masks.edges_of(mask := Mask(self.size, self.counts))
                return mask
            edges = masks.edges_of_runs(np.array(self.counts, np.int64), self.size)
        except ValueError as error:
            raise InputError(f"An annotation is damaged: {error}. Export it again.") from error
        return masks.encode(edges, self.size)


@dataclass(frozen=True, slots=True)
class Shape:
    polygons: tuple[tuple[Point, ...], ...] = ()  # The object is their union.
    runs: RunLengths | None = None
    corners: tuple[Point, ...] = ()  # Of a box that may be rotated, in order around it.
    keypoints: tuple[tuple[float, float, float], ...] = ()  # x, y, and 0 if it is not labelled.
    area: float | None = None  # As a share of the picture, where the annotation states it.

    def has(self, kind: ShapeKind) -> bool:
        if kind == "keypoints":
            return bool(self.keypoints)
        return bool(self.polygons or (self.runs if kind == "mask" else self.corners))

    def within(self, window: Window) -> "Shape":
        """The shape as a tile shows it. Keypoints outside the tile are not labelled there."""
        left, top, right, bottom = window
        size = (right - left, bottom - top)

        def moved(points: Iterable[Sequence[float]]) -> tuple[Point, ...]:
            return as_shares(((it[0] - left, it[1] - top) for it in points), size)

        return Shape(
            tuple(map(moved, self.polygons)),
            self.runs and replace(self.runs, window=window),
            moved(self.corners),
            tuple(
                (x, y, flag * (0 <= x <= 1 and 0 <= y <= 1))
                for (x, y), (_, _, flag) in zip(moved(self.keypoints), self.keypoints, strict=True)
            ),
            self.area and self.area / (size[0] * size[1]),
        )


NO_SHAPE = Shape()


def as_shares(points: Iterable[Sequence[float]], size: tuple[float, float]) -> tuple[Point, ...]:
    """Divides points by a width and a height."""
    return tuple((x / size[0], y / size[1]) for x, y in points)


def is_same_view(mask: Sequence[float], picture: Sequence[float]) -> bool:
    """Whether a mask has its picture's shape, at any size. Each is a height and a width."""
    return abs(mask[1] * picture[0] / (mask[0] * picture[1]) - 1) <= SAME_SHAPE + 1 / min(mask)


def pairs(values: Sequence[float]) -> tuple[Point, ...]:
    return tuple(zip(values[::2], values[1::2], strict=True))
