"""From a detector's raw outputs to scored boxes in the pixels of its input.

A decoder is a function of the outputs, the input's (height, width) and a score. To save time, it
may leave out boxes that score no more. Another package adds one through the entry point group
`edgefleet.decoders`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefleet_common.errors import ModelError, UnavailableError
from edgefleet_targets.tasks import DECODER_PLUGINS, ORIENTED, oriented
from edgefleet_targets.tasks.boxes import Floats, from_centres
from edgefleet_targets.tensors import Tensors

Size = tuple[int, int]

FINAL_COLUMNS = 6  # Of a box from a model that needs no suppression: corners, score and class.


@dataclass(frozen=True)
class Candidates:
    boxes: Floats
    scores: Floats
    classes: NDArray[Any]
    class_count: int | None = None  # Where the outputs show it.
    final: bool = False  # The model has already removed duplicates.
    points: Floats | None = None  # For each box: corners of x and y, or keypoints with a score too.


Decoder = Callable[[Tensors, Size, float], Candidates]


def yolox(outputs: Tensors, size: Size, least: float) -> Candidates:
    """[1, cells, 5 + classes]: offsets from each cell, log sizes, objectness and class scores."""
    rows = _table(outputs, "yolox")
    cells = grid_cells(size, len(rows))
    if cells is None or rows.shape[1] < 6:
        raise _wrong_outputs("yolox", outputs)
    likely = np.flatnonzero(rows[:, 4] > least)
    rows, cells = rows[likely], cells[likely]
    stride = cells[:, 2:]
    sizes = np.exp(np.minimum(rows[:, 2:4], 20)) * stride
    boxes = from_centres((rows[:, :2] + cells[:, :2]) * stride, sizes)
    return _best_class(boxes, rows[:, 5:], rows[:, 4])


def yolov5(outputs: Tensors, size: Size, least: float) -> Candidates:
    """[1, anchors, 5 + classes]: centres, sizes, objectness and class scores."""
    rows = _table(outputs, "yolov5")
    if _has_anchors_last(rows, size):  # The ultralytics package gives its v5 the head of v8.
        return yolov8(outputs, size, least)
    if rows.shape[1] < 6:
        raise _wrong_outputs("yolov5", outputs)
    unit, rows = _unit(rows[:, :4], size), rows[rows[:, 4] > least]
    boxes = from_centres(rows[:, :2], rows[:, 2:4]) * unit
    return _best_class(boxes, rows[:, 5:], rows[:, 4])


def yolov8(outputs: Tensors, size: Size, least: float) -> Candidates:
    """[1, 4 + classes, anchors], or [1, boxes, 6] of corners, score and class when NMS-free."""
    rows = _table(outputs, "yolov8")
    if rows.shape[1] == FINAL_COLUMNS:
        return Candidates(
            rows[:, :4] * _unit(rows[:, :4], size), rows[:, 4], rows[:, 5], final=True
        )
    if not _has_anchors_last(rows, size) or len(rows) < 5:
        raise _wrong_outputs("yolov8", outputs)
    unit, rows = _unit(rows[:4], size), rows.T[rows[4:].max(axis=0) > least]
    return _best_class(from_centres(rows[:, :2], rows[:, 2:4]) * unit, rows[:, 4:], 1)


def yolov8_with_more(
    outputs: Tensors, size: Size, least: float, count: int
) -> tuple[Candidates, Floats, Floats]:
    """Reads the table of `yolov8` where each box has `count` further values.

    Also returns those, and the scale from a box's four values to pixels.
    """
    rows = _table(outputs, "yolov8")
    if rows.shape[1] == FINAL_COLUMNS + count:
        unit, rows = _unit(rows[:, :4], size), rows[rows[:, 4] > least]
        found = Candidates(rows[:, :4] * unit, rows[:, 4], rows[:, 5], final=True)
    elif _has_anchors_last(rows, size) and len(rows) > 4 + count:
        unit, rows = _unit(rows[:4], size), rows.T[rows[4:-count].max(axis=0) > least]
        found = _best_class(from_centres(rows[:, :2], rows[:, 2:4]) * unit, rows[:, 4:-count], 1)
    else:
        raise _wrong_outputs("yolov8", outputs)
    return found, rows[:, -count:], np.resize(unit, 4)


def yolov8_obb(outputs: Tensors, size: Size, least: float) -> Candidates:
    """The table of `yolov8` with an angle after it. NMS-free, it still has centres and sizes."""
    found, angles, _ = yolov8_with_more(outputs, size, least, 1)
    first, second = found.boxes[:, :2], found.boxes[:, 2:]
    centres, sizes = (first, second) if found.final else ((first + second) / 2, second - first)
    corners = oriented.from_angles(centres, sizes, angles[:, 0])
    return replace(found, boxes=oriented.upright_boxes(corners), points=corners)


def ssd(outputs: Tensors, size: Size, least: float) -> Candidates:
    """Boxes (y1, x1, y2, x2 from 0 to 1), classes, scores and a count, as TensorFlow gives them."""
    values = list(outputs.values())
    if len(values) == 4 and values[1].ndim == 3:  # The order of TensorFlow 2.
        values = [values[1], values[3], values[0], values[2]]
    if len(values) != 4 or values[0].shape[2:] != (4,) or values[3].size != 1:
        raise _wrong_outputs("ssd", outputs)
    count = max(0, int(values[3].item()))
    boxes, classes, scores = (value[0, :count] for value in values[:3])
    return Candidates(boxes[:, [1, 0, 3, 2]] * np.tile(size[::-1], 2), scores, classes, final=True)


BUILTIN: dict[str, Decoder] = {
    "yolox": yolox,
    "yolov5": yolov5,
    "yolov8": yolov8,
    "ssd": ssd,
    ORIENTED: yolov8_obb,
}


def decoder_names() -> list[str]:
    return [*BUILTIN, *sorted(entry_points(group=DECODER_PLUGINS).names)]


def find_decoder(name: str | None) -> Decoder:
    if name in BUILTIN:
        return BUILTIN[name]
    for entry in entry_points(group=DECODER_PLUGINS):
        if entry.name == name:
            decoder: Decoder = entry.load()
            return decoder
    raise UnavailableError(f"The decoder {name!r} is not installed here. Install its plugin.")


def _table(outputs: Tensors, decoder: str) -> Floats:
    first = next(iter(outputs.values()))
    if first.ndim != 3 or len(first) != 1:
        raise _wrong_outputs(decoder, outputs)
    return np.asarray(first[0], np.float32)


def _wrong_outputs(decoder: str, outputs: Tensors) -> ModelError:
    shapes = ", ".join(f"{name!r} {list(value.shape)}" for name, value in outputs.items())
    return ModelError(f"The decoder {decoder} cannot read the outputs {shapes}.")


@cache
def grid_cells(size: Size, count: int) -> Floats | None:
    """Column, row and stride of each cell, for the strides that give `count` of them."""
    for strides in ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32)):
        shapes = [(-(-size[0] // stride), -(-size[1] // stride)) for stride in strides]
        if sum(rows * columns for rows, columns in shapes) == count:
            cells = [
                (column, row, stride)
                for shape, stride in zip(shapes, strides, strict=True)
                for row, column in np.ndindex(shape)
            ]
            return np.array(cells, np.float32)
    return None


def _has_anchors_last(rows: Floats, size: Size) -> bool:
    return len(rows) < rows.shape[1] or grid_cells(size, rows.shape[1]) is not None


def _unit(boxes: Floats, size: Size) -> Floats:
    """The scale from boxes to pixels. Exports to TFLite give boxes from 0 to 1."""
    return np.array(size[::-1] * 2 if boxes.max(initial=0) < 4 else (1,), np.float32)


def _best_class(boxes: Floats, scores: Floats, objectness: Floats | int) -> Candidates:
    classes = scores.argmax(axis=1)
    best = scores[np.arange(len(scores)), classes] * objectness
    return Candidates(boxes, best, classes, class_count=scores.shape[1])
