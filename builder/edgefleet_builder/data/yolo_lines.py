"""The lines of YOLO's text files: a class, and then a box, an outline, or a box with keypoints."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from edgefleet_builder.data.files import read_document
from edgefleet_builder.data.samples import Box
from edgefleet_builder.data.shapes import NO_SHAPE, Shape, pairs
from edgefleet_common.errors import InputError
from edgefleet_common.text_files import read_text

MAX_COORDINATE = 1.5  # Boxes may overhang the picture. Beyond this they are in pixels.
FLAGS = {0, 1, 2}  # Of a keypoint: not labelled, hidden, visible.

KeypointShape = tuple[int, int]  # How many keypoints, and how many values each has.


def stated_keypoints(path: Path) -> KeypointShape | None:
    """Reads `kpt_shape` from a data.yaml."""
    document = read_document(path)
    match document.get("kpt_shape") if isinstance(document, dict) else None:
        case None:
            return None
        case [int(count), 2 | 3 as values] if count > 0:
            return count, values
    raise InputError(f"{path}: kpt_shape should be like [17, 3], or [17, 2] without visibility.")


def evident_keypoints(files: Sequence[Path]) -> KeypointShape | None:
    """Finds keypoints with visibility that no data.yaml states, where no outline looks so."""
    lengths, is_no_outline = set(), False
    with contextlib.suppress(ValueError):  # Reading the boxes will name the line.
        for _, _, words in (line for file in files for line in _lines(file)):
            flags = set(map(float, words[7::3]))
            lengths.add(len(words))
            if not flags or len(words) % 3 != 2 or not flags <= FLAGS or len(lengths) > 1:
                return None
            is_no_outline |= len(words) % 2 == 0 or 2 in flags
    return ((lengths.pop() - 5) // 3, 3) if is_no_outline else None


def read_boxes(path: Path, keypoints: KeypointShape | None) -> tuple[Box, ...]:
    boxes = []
    for number, line, words in _lines(path):
        try:
            boxes.append(_box([float(word) for word in words], keypoints))
        except ValueError as error:
            more = ", then {} keypoints of {} values each".format(*keypoints) if keypoints else ""
            raise InputError(
                f"{path}, line {number} should hold a class's number, then x, y, width and "
                f"height from 0 to 1{more}, not {line.strip()[:80]!r}."
            ) from error
    return tuple(boxes)


def _lines(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if words := line.partition("#")[0].split():
            yield number, line, words


def _box(numbers: list[float], keypoints: KeypointShape | None) -> Box:
    (label, *values), shape = numbers, NO_SHAPE
    if keypoints and len(values) > 4:
        values, shape = values[:4], _keypoints(values[4:], *keypoints)
    if not label.is_integer() or not all(abs(value) <= MAX_COORDINATE for value in values):
        raise ValueError("out of range")
    if len(values) >= 6 and len(values) % 2 == 0:  # An outline, or an oriented box's corners.
        xs, ys, points = values[::2], values[1::2], pairs(values)
        shape = Shape((points,), corners=points if len(points) == 4 else ())
        return Box(str(int(label)), (min(xs), min(ys), max(xs), max(ys)), shape=shape)
    x, y, w, h = values
    if min(w, h) < 0:
        raise ValueError("negative size")
    return Box(str(int(label)), (x - w / 2, y - h / 2, x + w / 2, y + h / 2), shape=shape)


def _keypoints(values: list[float], count: int, each: int) -> Shape:
    """Without visibility, a negative coordinate marks a keypoint that is not labelled."""
    if len(values) != count * each:
        raise ValueError("another number of keypoints")
    places = list(zip(values[::each], values[1::each], strict=True))
    flags = values[2::3] if each == 3 else [float(min(it) >= 0) for it in places]
    points = [
        (x, y, flag) if flag else (0.0, 0.0, 0.0)
        for (x, y), flag in zip(places, flags, strict=True)
    ]
    if not all(abs(x) <= MAX_COORDINATE >= abs(y) and 0 <= flag <= 2 for x, y, flag in points):
        raise ValueError("out of range")
    return Shape(keypoints=tuple(points))
