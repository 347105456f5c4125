"""From a detector's raw outputs to scored boxes in the pixels of its input.

A decoder is a function of the outputs, the input's (height, width) and a score. To save time, it
may leave out boxes that score no more. Another package adds one through the entry point group
`edgefleet.decoders`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import entry_points
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefleet_common.errors import ModelError, UnavailableError
from edgefleet_targets.tasks import DECODER_PLUGINS, LATER_DECODERS, ORIENTED, OutputSpec, oriented
from edgefleet_targets.tasks.boxes import Floats, from_centres
from edgefleet_targets.tensors import Tensors

Size = tuple[int, int]

FINAL_COLUMNS = 6  # Of a box from a model that needs no suppression: corners, score and class.
NANODET_BINS = 8
_BINS, _SIGNS = np.arange(NANODET_BINS, dtype=np.float32), np.array([[-1], [1]], np.float32)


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


def detr(outputs: Tensors, size: Size, least: float, *, softmax: bool = True) -> Candidates:
    """A box for each query, in one of three forms. Centres and sizes are from 0 to 1.

    Logits and boxes; labels, corners and scores; or Ultralytics' one table.
    """
    values, pixels = list(outputs.values()), np.array(size[::-1] * 2, np.float32)
    ranks = [value.ndim for value in values]
    if ranks == [2, 3, 2] and values[1].shape == (*values[0].shape, 4) == (*values[2].shape, 4):
        labels, corners, scores = (value[0] for value in values)
        return Candidates(corners * _unit(corners, size), scores, labels, final=True)
    rows = _table(outputs, "detr")
    if ranks == [3] and rows.shape[1] > 4:
        boxes = from_centres(rows[:, :2], rows[:, 2:4]) * pixels
        if rows.shape[1] == 6 and (rows[:, 5] == rows[:, 5].round()).all():  # A score and a class.
            return Candidates(boxes, rows[:, 4], rows[:, 5], final=True)
        return replace(_best_class(boxes, rows[:, 4:], 1), final=True)
    if ranks != [3, 3] or values[1].shape != (1, len(rows), 4) or rows.shape[1] <= softmax:
        raise _wrong_outputs("detr", outputs)
    centred = np.asarray(values[1][0], np.float32)
    boxes = from_centres(centred[:, :2], centred[:, 2:]) * pixels
    if softmax:  # The last class is for no object.
        shares = np.exp(rows - rows.max(axis=1, keepdims=True))
        return replace(_best_class(boxes, shares[:, :-1], 1 / shares.sum(axis=1)), final=True)
    # Each class has a score of its own, and as many are kept as there are queries.
    scores = 1 / (1 + np.exp(-np.maximum(rows.ravel(), -80)))
    kept = np.flatnonzero(scores > least)
    if len(kept) > len(rows):
        kept = kept[np.argpartition(-scores[kept], len(rows))[: len(rows)]]
    queries, classes = np.divmod(kept, rows.shape[1])
    return Candidates(boxes[queries], scores[kept], classes, rows.shape[1], final=True)


def nanodet(outputs: Tensors, size: Size, least: float) -> Candidates:
    """Class scores, and a histogram of the distance to each side, for each cell.

    They come as two outputs for each stride, or side by side in one table.
    """
    levels = nanodet_levels(outputs)
    cells = grid_cells(size, sum(len(scores) for scores, _ in levels)) if levels else None
    if cells is None:
        raise _wrong_outputs("nanodet", outputs)
    # NanoDet-Plus, which has a fourth stride, measures from a cell's corner.
    offset = 0.0 if cells[-1, 2] == 64 else 0.5
    parts, start, is_likely = [], 0, np.zeros(len(cells), bool)
    for scores, bins in levels:
        own = is_likely[start : (start := start + len(scores))]
        # Several times as quick as the maximum of each row.
        own[(scores > least).ravel().nonzero()[0] // scores.shape[1]] = True
        parts.append((scores.compress(own, 0), bins.compress(own, 0)))
    scores, bins = map(np.concatenate, zip(*parts, strict=True))
    logits, cells = bins.reshape(-1, NANODET_BINS).astype(np.float32), cells.compress(is_likely, 0)
    shares = np.exp(logits - logits.max(axis=1, keepdims=True))
    sides = ((shares * _BINS).sum(axis=1) / shares.sum(axis=1)).reshape(-1, 2, 2)
    corners = (cells[:, None, :2] + offset + sides * _SIGNS) * cells[:, None, 2:]
    return _best_class(corners.reshape(-1, 4), scores, 1)


def nanodet_levels(outputs: Tensors) -> list[tuple[Floats, Floats]]:
    """The scores and the histograms of each stride, finest first. Empty for other outputs."""
    width = 4 * NANODET_BINS
    if any(it.ndim < 2 or it.shape[:-2] not in ((), (1,)) for it in outputs.values()):
        return []
    tables: list[NDArray[Any]] = [it[0] if it.ndim == 3 else it for it in outputs.values()]
    if len(tables) == 1:
        (table,) = tables
        return [(table[:, :-width], table[:, -width:])] if table.shape[1] > width else []
    tables.sort(key=lambda it: (-len(it), it.shape[1] == width))
    levels = list(zip(tables[::2], tables[1::2], strict=False))
    fits = (a.shape[1] == tables[0].shape[1] and b.shape == (len(a), width) for a, b in levels)
    return levels if len(tables) % 2 == 0 and all(fits) else []


BUILTIN: dict[str, Decoder] = {
    "yolox": yolox,
    "yolov5": yolov5,
    "yolov8": yolov8,
    "ssd": ssd,
    ORIENTED: yolov8_obb,
    "detr": detr,
    "nanodet": nanodet,
}


def decoder_names() -> list[str]:
    return [*BUILTIN, *sorted(entry_points(group=DECODER_PLUGINS).names - BUILTIN.keys())]


@cache
def is_builtin(name: str | None) -> bool:
    """A plugin keeps a name that it had before the built-in decoder did."""
    is_taken = name in LATER_DECODERS and name in entry_points(group=DECODER_PLUGINS).names
    return name in BUILTIN and not is_taken


def find_decoder(output: OutputSpec) -> Decoder:
    if (name := output.decoder) and is_builtin(name):
        return partial(detr, softmax=output.softmax) if name == "detr" else BUILTIN[name]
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
