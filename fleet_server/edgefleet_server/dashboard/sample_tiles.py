"""What one tile of the Samples page shows: the shapes on its picture, and its answers in words."""

from collections import Counter
from typing import Any, NamedTuple

import msgspec
import numpy as np

from edgefleet_common.wording import name_some
from edgefleet_server.dashboard.formatting import number
from edgefleet_server.fleet import Work
from edgefleet_server.samples import classes
from edgefleet_server.samples.classes import Labelling
from edgefleet_server.samples.previews import SOUND_TYPES
from edgefleet_server.samples.search import Answer, SampleView
from edgefleet_targets.drawing import (
    COCO_LIMBS,
    COCO_POINTS,
    COLOURS,
    is_shown,
)
from edgefleet_targets.tasks import Mask, Prediction, masks
from edgefleet_targets.tasks.anomaly import VERDICTS
from edgefleet_targets.tasks.pose_decoders import SURE_POINT

MAX_SHAPES, MAX_MASKS, MAX_NAMED, MAX_NAME = 40, 10, 4, 40
MASK_CELLS, MAX_STRIPS = 64, 400  # Along each side of the picture; and in one mask.
_PARTS = {"mask": "masks", "keypoints": "keypoints"}


class Shape(NamedTuple):
    whose: str  # said, other or given.
    outline: str  # This and the next two are SVG paths.
    points: str
    area: str
    colour: str  # Of the area, by its class.
    name: str
    x: float  # Of the name.
    y: float


class Tile(NamedTuple):
    sample: SampleView
    labelling: Labelling

    @property
    def said(self) -> Answer:
        return self.labelling.claimed(self.sample.predictions)

    @property
    def other(self) -> Answer:
        return self.labelling.claimed(self.sample.other.predictions if self.sample.other else [])

    @property
    def is_sound(self) -> bool:
        return self.sample.suffix in SOUND_TYPES

    @property
    def letter(self) -> float:
        """The height of a letter, in the picture's pixels."""
        return max(self.sample.width or 0, 4 / 3 * (self.sample.height or 0)) / 22

    @property
    def shapes(self) -> list[Shape]:
        """Those of its label, or until it has one that says where, of both releases."""
        label = self.sample.label
        answers = {"other": self.other, "said": self.said}
        if label is not None and all("box" in it or "mask" in it for it in label):
            answers = {"given": label}
        return [
            self._shape(whose, it, at)
            for whose, answer in answers.items()
            for at, it in enumerate(msgspec.convert(answer[:MAX_SHAPES], list[Prediction]))
            if is_shown(it)
        ]

    def in_words(self, answer: Answer, *, scores: bool = False) -> str:
        if not answer:
            return "nothing"
        if len(answer) == 1:
            (only,) = answer
            score = number(only["score"]) if only["label"] in VERDICTS else f"{only['score']:.2f}"
            names = [_name(only) + f" {score}" * (scores and "values" not in only)]
        else:
            counts = Counter(map(_name, answer))
            names = [name + f" \N{MULTIPLICATION SIGN}{n}" * (n > 1) for name, n in counts.items()]
        parts = [word for key, word in _PARTS.items() if any(key in it for it in answer)]
        return name_some(names, MAX_NAMED) + f", with {' and '.join(parts)}" * bool(parts)

    def _shape(self, whose: str, item: Prediction, at: int) -> Shape:
        has_area = whose != "other" and at < MAX_MASKS  # One release's would hide the other's.
        area, middle = self._area(item.mask) if item.mask and has_area else ("", None)
        x1, y1, x2, y2 = item.box or (middle or (0, 0)) * 2
        corners = item.corners or (((x1, y1), (x2, y1), (x2, y2), (x1, y2)) if item.box else ())
        points = (item.keypoints or ())[:64]
        seen = {n: f"{x:.0f} {y:.0f}" for n, (x, y, it) in enumerate(points) if it >= SURE_POINT}
        limbs = COCO_LIMBS if len(points) == COCO_POINTS else ()
        ring = "L".join(f"{x:.0f} {y:.0f}" for x, y in corners[:4])
        return Shape(
            whose,
            outline=f"M{ring}Z" * bool(ring)
            + "".join(f"M{seen[a]}L{seen[b]}" for a, b in limbs if a in seen and b in seen),
            points="".join(f"M{it}h0" for it in seen.values()),
            area=area,
            colour=COLOURS[item.index % len(COLOURS)],
            name=item.label[:MAX_NAME] * (at < MAX_NAMED and bool(item.box or middle)),
            x=round(x1 + self.letter / 4),
            y=round(y2 - self.letter / 3 if whose == "other" else y1 + self.letter),
        )

    def _area(self, mask: Mask) -> tuple[str, tuple[float, float] | None]:
        """A coarse path of upright strips, and a place in it for a name."""
        try:
            places = [
                ((np.arange(MASK_CELLS) + 0.5) / MASK_CELLS * it).astype(int) for it in mask.size
            ]
            cells = masks.sampled(mask, *places).T
        except (ValueError, OverflowError):  # A device or a person may have sent anything.
            return "", None
        columns, rows = np.diff(cells, prepend=False, append=False).nonzero()
        xs = np.linspace(0, self.sample.width or 0, MASK_CELLS + 1).round(1).tolist()
        ys = np.linspace(0, self.sample.height or 0, MASK_CELLS + 1).round(1).tolist()
        strips = np.column_stack([columns[::2], rows[::2], rows[1::2]])
        strips = strips[:: len(strips) // MAX_STRIPS + 1].tolist()
        if not strips:
            return "", None
        path = (f"M{xs[x]:g} {ys[a]:g}V{ys[b]:g}H{xs[x + 1]:g}V{ys[a]:g}" for x, a, b in strips)
        x, top, _ = max(strips[: len(strips) // 3 + 1], key=lambda it: it[2] - it[1])
        return "".join(path), (xs[x], ys[top])


def as_seen(answer: Answer) -> Answer:
    """An answer as a label. A keypoint that was not drawn has not been confirmed."""
    return [
        it | {"keypoints": [(x, y, float(n >= SURE_POINT)) for x, y, n in it["keypoints"]]}
        if "keypoints" in it
        else it
        for it in answer
    ]


def tile_of(work: Work, sample: SampleView) -> Tile:
    return Tile(sample, classes.labelling(work, sample.model, sample.version, sample.task))


def _name(item: dict[str, Any]) -> str:
    values = item.get("values", ())
    shown = " ".join(map(number, values[:3])) + " …" * (len(values) > 3)
    return f"{item['label'][:MAX_NAME]} {shown}".strip()
