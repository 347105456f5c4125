"""From a pose model's raw outputs to scored boxes with keypoints, in the pixels of its input.

A decoder is as a detector's, and also takes how many keypoints there are and how many values the
output has for each.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from edgefleet_common.errors import ModelError
from edgefleet_targets.tasks.boxes import Floats
from edgefleet_targets.tasks.decoders import Candidates, Size, yolov8_with_more
from edgefleet_targets.tensors import Tensors

SURE_POINT = 0.3  # The score from which a keypoint counts as seen, as MoveNet's makers advise.
MULTIPOSE_COLUMNS = 5  # After the keypoints: y1, x1, y2, x2 and a score.
BLUR, BLUR_REACH = 0.8, 3  # In cells. Further out, the Gaussian is under a 100,000th.

Cells = NDArray[np.intp]
KeypointShape = tuple[int, int]
PoseDecoder = Callable[[Tensors, Size, float, KeypointShape], Candidates]

_FIRST_CLASS = np.zeros(1, np.int64)


def yolov8(outputs: Tensors, size: Size, least: float, shape: KeypointShape) -> Candidates:
    """Ultralytics' table, followed by x, y and perhaps a score for each keypoint."""
    count, values = shape
    found, more, unit = yolov8_with_more(outputs, size, least, count * values)
    points = np.ones((len(more), count, 3), np.float32)
    points[..., :values] = more.reshape(-1, count, values)
    points[..., :2] *= unit[:2]
    return replace(found, points=points)


def movenet(outputs: Tensors, size: Size, least: float, shape: KeypointShape) -> Candidates:
    """[1, 1, keypoints, 3] of y, x and score. Multipose has a row of those, and a box, for each."""
    first, (count, _) = next(iter(outputs.values())), shape
    scale = np.array([size[1], size[0], 1], np.float32)
    if first.shape == (1, 1, count, 3):
        return _one_pose(first[0, 0].take((1, 0, 2), axis=1) * scale)
    if first.ndim != 3 or first.shape[::2] != (1, 3 * count + MULTIPOSE_COLUMNS):
        raise _unreadable("movenet", outputs, count)
    rows = first[0]
    points = rows[:, : 3 * count].reshape(-1, count, 3)[..., [1, 0, 2]] * scale
    boxes = rows[:, [-4, -5, -2, -3]] * scale[[0, 1, 0, 1]]
    return Candidates(boxes, rows[:, -1], np.zeros(len(rows), int), 1, final=True, points=points)


def heatmaps(outputs: Tensors, size: Size, least: float, shape: KeypointShape) -> Candidates:
    """A map for each keypoint, read as SimpleBaseline and HRNet do.

    The peak moves a quarter of a cell towards its higher neighbour.
    """
    maps, rows, columns, peaks = _peaks("heatmaps", outputs, shape[0])
    _, height, width = maps.shape
    near = _around(maps, rows, columns, 1)
    inside = (columns > 1) & (columns < width - 1) & (rows > 1) & (rows < height - 1)
    x = columns + inside * np.sign(near[:, 1, 2] - near[:, 1, 0]) / 4
    y = rows + inside * np.sign(near[:, 2, 1] - near[:, 0, 1]) / 4
    return _one_pose(np.stack([x * (size[1] / width), y * (size[0] / height), peaks], axis=1))


def vitpose(outputs: Tensors, size: Size, least: float, shape: KeypointShape) -> Candidates:
    """A map for each keypoint, read as ViTPose does (DARK and UDP).

    The peak moves to the top of the parabola through the blurred map's logarithm, by at most a
    cell. A map's first and last cells lie on the picture's edges.
    """
    maps, rows, columns, peaks = _peaks("vitpose", outputs, shape[0])
    _, height, width = maps.shape
    blur = _blur()
    near = np.log((blur @ _around(maps, rows, columns, BLUR_REACH + 1) @ blur.T).clip(1e-3, 50))
    near[rows == 0, 0], near[rows == height - 1, 2] = (
        near[rows == 0, 1],
        near[rows == height - 1, 1],
    )
    for side, at in ((0, columns == 0), (2, columns == width - 1)):
        near[at, :, side] = near[at, :, 1]
    (corner, up, _), (left, top, right), (_, down, opposite) = near.transpose(1, 2, 0)
    dx, dy, tiny = (right - left) / 2, (down - up) / 2, np.finfo(np.float32).eps
    xx, yy = right - 2 * top + left + tiny, down - 2 * top + up + tiny
    xy = (opposite + corner + 2 * top - right - left - down - up) / 2
    scale = np.where((joint := xx * yy - xy * xy) == 0, np.inf, joint)
    x = columns - ((yy * dx - xy * dy) / scale).clip(-1, 1)
    y = rows - ((xx * dy - xy * dx) / scale).clip(-1, 1)
    return _one_pose(np.stack([x * size[1] / (width - 1), y * size[0] / (height - 1), peaks], 1))


POSE_DECODERS: dict[str, PoseDecoder] = {
    "yolov8": yolov8,
    "movenet": movenet,
    "heatmaps": heatmaps,
    "vitpose": vitpose,
}


def _one_pose(points: Floats) -> Candidates:
    """Its score is the keypoints' mean, and its box lies around those that are seen."""
    rows = points.tolist()
    xs, ys, _ = zip(*([it for it in rows if it[2] >= SURE_POINT] or rows), strict=True)
    score = sum(it[2] for it in rows) / len(rows)
    row = np.array([[min(xs), min(ys), max(xs), max(ys), score]])
    return Candidates(row[:, :4], row[:, 4], _FIRST_CLASS, 1, final=True, points=points[None])


def _peaks(decoder: str, outputs: Tensors, count: int) -> tuple[Floats, Cells, Cells, Floats]:
    """The maps, with each peak's row, column and score. The keypoints' axis may come last."""
    first = next(iter(outputs.values()))
    if first.ndim != 4 or len(first) != 1 or count not in (first.shape[1], first.shape[3]):
        raise _unreadable(decoder, outputs, count)
    maps = first[0] if first.shape[1] == count else first[0].transpose(2, 0, 1)
    if min(maps.shape[1:]) <= BLUR_REACH:
        raise _unreadable(decoder, outputs, count)
    rows, columns = np.divmod(maps.reshape(count, -1).argmax(axis=1), maps.shape[2])
    return maps, rows, columns, maps[np.arange(count), rows, columns].clip(0, 1)


def _around(maps: Floats, rows: Cells, columns: Cells, reach: int) -> Floats:
    """The cells around each map's peak. Beyond its edges, a map is mirrored."""
    steps = np.arange(-reach, reach + 1)
    down, across = (
        np.minimum(np.maximum(at, -1 - at), 2 * side - 1 - at)
        for at, side in (
            (rows[:, None] + steps, maps.shape[1]),
            (columns[:, None] + steps, maps.shape[2]),
        )
    )
    cells = maps[np.arange(len(maps))[:, None, None], down[:, :, None], across[:, None]]
    return np.asarray(cells, np.float64)


@cache
def _blur() -> Floats:
    """Blurs a line of cells into its middle three."""
    steps = np.arange(-BLUR_REACH - 1, BLUR_REACH + 2) - np.arange(-1, 2)[:, None]
    weights = np.exp(-(steps**2) / (2 * BLUR**2)) * (np.abs(steps) <= BLUR_REACH)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _unreadable(decoder: str, outputs: Tensors, count: int) -> ModelError:
    shapes = ", ".join(f"{name!r} {list(value.shape)}" for name, value in outputs.items())
    return ModelError(f"The decoder {decoder} cannot read {count} keypoints from {shapes}.")
