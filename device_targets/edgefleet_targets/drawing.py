"""Draws predictions on a picture, for `edgefleet run`, the build's report and cameras."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec
import numpy as np
from PIL import Image, ImageDraw

from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.preprocess.geometry import Axis
from edgefleet_targets.tasks import Mask, OutputSpec, Prediction, Predictions, masks
from edgefleet_targets.tasks.pose_decoders import SURE_POINT
from edgefleet_targets.tasks.segmentation import BACKGROUND

COLOURS = (
    *("#00e5ff", "#ff5c8a", "#76ff03", "#ffab40", "#b388ff", "#1de9b6"),
    *("#ff6e40", "#64b5f6", "#f48fff", "#c6ff9e", "#ffd1b3", "#9fa8ff"),
)
# The limbs between COCO's 17 keypoints: the face, the arms, the trunk and the legs.
COCO_POINTS = 17
COCO_LIMBS = (
    *((0, 1), (0, 2), (1, 2), (1, 3), (2, 4), (3, 5), (4, 6)),
    *((5, 7), (7, 9), (6, 8), (8, 10)),
    *((5, 6), (5, 11), (6, 12), (11, 12)),
    *((11, 13), (13, 15), (12, 14), (14, 16)),
)
MASK_OPACITY = 115  # Of 255.
MOST_LISTED = 10


def is_placed(prediction: Prediction) -> bool:
    """Whether it says where in the picture something is."""
    return bool(prediction.box or prediction.mask or prediction.keypoints or prediction.corners)


def is_shown(it: Prediction, output: OutputSpec | None = None) -> bool:
    """The background is not. Without the model's `output`, it is known by its name."""
    if it.box or not it.mask:
        return is_placed(it)
    number = output.options.get("background") if output else None
    return not BACKGROUND.fullmatch(it.label) if number is None else it.index != number


def _part_answers(prediction: Prediction) -> Iterator[Predictions]:
    """What `crop` steps have added to it."""
    for value in (prediction.extra or {}).values():
        with suppress(msgspec.ValidationError):
            yield msgspec.convert(value, list[Prediction])


def scaled_view(original: tuple[int, int], shown: tuple[int, int]) -> Geometry:
    """The view of a whole picture at another size. Both are a height and a width."""
    return Geometry(*(Axis(old, new, 0, new) for old, new in zip(original, shown, strict=True)))


class Canvas:
    """An RGB picture to draw on. `view` says where the upright original lies in it."""

    def __init__(self, image: Image.Image, view: Geometry | None = None) -> None:
        self.image, self.pen = image, ImageDraw.Draw(image)
        self.letters = max(12, min(image.size) // 30)
        self.stroke = self.letters // 6
        self._view = view or scaled_view(image.size[::-1], image.size[::-1])

    def predictions(self, found: Predictions, output: OutputSpec | None = None) -> None:
        """Draws those that have a place, the best on top. A mask with no box is named in a list."""
        shown = [it for it in found if is_shown(it, output)]
        parts = [it for box in shown for answer in _part_answers(box) for it in answer]
        shown += [  # A pose already has the box of its crop.
            msgspec.structs.replace(it, box=None) if it.keypoints else it
            for it in filter(is_shown, parts)
        ]
        coloured = [(it, COLOURS[it.index % len(COLOURS)]) for it in shown]
        for it, colour in coloured[::-1]:
            if it.mask:
                with suppress(ValueError):  # A user's step may have written anything there.
                    self._mask(it.mask, colour)
        for it, colour in coloured[::-1]:
            self._shape(it, colour)
        regions = {it.label: colour for it, colour in coloured if it.mask and not it.box}
        for row, (label, colour) in enumerate(list(regions.items())[:MOST_LISTED]):
            self.write(6, 4 + 1.3 * self.letters * row, label, colour)

    def captions(self, lines: Sequence[str]) -> None:
        """Writes lines at the bottom."""
        for row, line in enumerate(lines):
            above = 1.3 * self.letters * (len(lines) - row) + 4
            self.write(8, self.image.height - above, line, "yellow")

    def write(self, x: float, y: float, text: str, colour: str) -> None:
        text = " ".join(text.split())[:200]
        self.pen.text(
            (x, y), text, colour, font_size=self.letters, stroke_width=2, stroke_fill="black"
        )

    def _shape(self, it: Prediction, colour: str) -> None:
        outline = it.corners
        if it.box and not outline:
            left, top, right, bottom = it.box
            outline = (left, top), (right, top), (right, bottom), (left, bottom)
        if outline:
            points = [self._at(*point) for point in outline]
            self.pen.line([*points, *points[:2]], colour, self.stroke, "curve")
            x, y = min(points, key=sum)
            score = f" {it.score:.2f}" if it.score < 1 else ""
            best = (answer[0] for answer in _part_answers(it) if answer)
            classes = "".join(f", {part.label}" for part in best if not is_placed(part))
            self.write(max(x, 0) + 4, max(y, 0) + 2, it.label + score + classes, colour)
        if it.keypoints:
            self._keypoints(it.keypoints, colour)

    def _keypoints(self, keypoints: Sequence[tuple[float, float, float]], colour: str) -> None:
        sure = {n: self._at(x, y) for n, (x, y, it) in enumerate(keypoints) if it >= SURE_POINT}
        for a, b in COCO_LIMBS if len(keypoints) == COCO_POINTS else ():
            if a in sure and b in sure:
                self.pen.line([sure[a], sure[b]], colour, self.stroke)
        reach = self.stroke + 1
        for x, y in sure.values():
            self.pen.ellipse((x - reach, y - reach, x + reach, y + reach), "white", "black")

    def _mask(self, mask: Mask, colour: str) -> None:
        rows, columns = (
            np.floor((np.arange(it.output) + 0.5 - it.offset) * side / it.resized).astype(np.int64)
            for it, side in zip((self._view.y, self._view.x), mask.size, strict=True)
        )
        x1, y1, x2, y2 = masks.bounds(mask) or (0, 0, 0, 0)
        (top, bottom), (left, right) = rows.searchsorted([y1, y2]), columns.searchsorted([x1, x2])
        if top < bottom and left < right:
            cover = masks.sampled(mask, rows[top:bottom], columns[left:right])
            shade = Image.fromarray(cover.astype(np.uint8) * MASK_OPACITY)
            self.image.paste(colour, (int(left), int(top)), shade)

    def _at(self, x: float, y: float) -> tuple[float, float]:
        """Far outside the picture, drawing a line would take long, so points are kept near."""
        across, down = (
            min(max(at * it.resized / it.source + it.offset, -it.output), 2 * it.output)
            for at, it in ((x, self._view.x), (y, self._view.y))
        )
        return across, down
