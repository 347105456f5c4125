"""What one tile of the Samples page shows: the shapes on its picture, and its answers in words."""

from collections import Counter
from typing import Any, NamedTuple

from edgefleet_server.dashboard.formatting import number
from edgefleet_server.fleet import Work
from edgefleet_server.samples import classes
from edgefleet_server.samples.classes import Labelling
from edgefleet_server.samples.previews import SOUND_TYPES
from edgefleet_server.samples.search import Answer, SampleView

MAX_SHAPES, MAX_NAMED, MAX_NAME = 40, 4, 40
SEEN_POINT = 0.5
_PARTS = {"mask": "masks", "keypoints": "keypoints"}


class Shape(NamedTuple):
    whose: str  # said, other or given.
    outline: str  # This and the next are SVG paths.
    points: str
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
        if label is not None and all("box" in it for it in label):
            answers = {"given": label}
        return [
            self._shape(whose, it, is_named=at < MAX_NAMED)
            for whose, answer in answers.items()
            for at, it in enumerate(answer[:MAX_SHAPES])
            if "box" in it
        ]

    def in_words(self, answer: Answer, *, scores: bool = False) -> str:
        if not answer:
            return "nothing"
        if len(answer) == 1:
            names = [_name(answer[0]) + f" {answer[0]['score']:.2f}" * scores]
        else:
            counts = Counter(map(_name, answer))
            names = [name + f" \N{MULTIPLICATION SIGN}{n}" * (n > 1) for name, n in counts.items()]
        more = f" and {len(names) - MAX_NAMED} more" * (len(names) > MAX_NAMED)
        parts = [word for key, word in _PARTS.items() if any(key in it for it in answer)]
        return ", ".join(names[:MAX_NAMED]) + more + f", with {' and '.join(parts)}" * bool(parts)

    def _shape(self, whose: str, item: dict[str, Any], *, is_named: bool) -> Shape:
        x1, y1, x2, y2 = item["box"]
        corners = item.get("corners", ((x1, y1), (x2, y1), (x2, y2), (x1, y2)))[:4]
        seen = [it for it in item.get("keypoints", ())[:64] if it[2] >= SEEN_POINT]
        return Shape(
            whose,
            outline="M" + "L".join(f"{x:.0f} {y:.0f}" for x, y in corners) + "Z",
            points="".join(f"M{x:.0f} {y:.0f}h0" for x, y, _ in seen),
            name=_name(item) * is_named,
            x=round(x1 + self.letter / 4),
            y=round(y2 - self.letter / 3 if whose == "other" else y1 + self.letter),
        )


def tile_of(work: Work, sample: SampleView) -> Tile:
    return Tile(sample, classes.labelling(work, sample.model, sample.version, sample.task))


def _name(item: dict[str, Any]) -> str:
    values = item.get("values", ())
    shown = " ".join(map(number, values[:3])) + " …" * (len(values) > 3)
    return f"{item['label'][:MAX_NAME]} {shown}".strip()
