"""What a model was shown and what it said, as counts."""

import math
from collections import Counter, defaultdict
from typing import Annotated

import msgspec

from edgefleet_ota.formats import Count, Name
from edgefleet_targets.tasks import Signals

LOOKS = ("brightness", "contrast", "sharpness")
SOUND_LOOKS = ("loudness", "pitch", "clipping")
LOOKS_BY_INPUT = {
    "pictures": LOOKS,
    "sound": SOUND_LOOKS,
    "speech": SOUND_LOOKS,
    "rows": ("readings",),
}
ALL_LOOKS = frozenset(name for names in LOOKS_BY_INPUT.values() for name in names)
FEWEST_IN_A_SUMMARY = 20  # Fewer, and a summary would tell what was in one picture.
MOST_CLASSES = 64

Bin = Annotated[int, msgspec.Meta(ge=0, le=255)]


class Summary(msgspec.Struct, frozen=True):
    """Counts over many requests, each on its own: nothing ties a class to a picture or a time."""

    samples: Count
    classes: dict[Count, Count]  # Of the first prediction. The rarest are left out.
    confidence: dict[Bin, Count]  # By `confidence_bin`.
    looks: dict[Name, dict[Bin, Count]]  # For each of its input's looks, by `look_bin`.
    found: Count | None = None  # Objects in all, where the task finds any number of them.


def confidence_bin(score: float) -> int:
    """Tenths."""
    return min(max(int(score * 10), 0), 9)


def look_bin(level: float) -> int:
    """Finer near zero, where a dark or blurred picture lies."""
    return min(int(2 * math.sqrt(max(level, 0))), 31)


class Summariser:
    def __init__(self) -> None:
        self._samples = 0
        self._found: int | None = None
        self._classes: Counter[int] = Counter()
        self._confidence: Counter[int] = Counter()
        self._looks: dict[str, Counter[int]] = defaultdict(Counter)

    def add(
        self,
        signals: Signals,
        looks: tuple[float, ...] | None,
        input_kind: str = "pictures",
    ) -> None:
        """`looks` is from `Input.looks`."""
        if signals.best or signals.found is not None or looks:
            self._samples += 1
        if signals.found is not None:
            self._found = (self._found or 0) + signals.found
        if best := signals.best:
            self._classes[max(best[0], 0)] += 1
            self._confidence[confidence_bin(best[1])] += 1
        for name, level in zip(LOOKS_BY_INPUT.get(input_kind, ()), looks or (), strict=False):
            self._looks[name][look_bin(level)] += 1

    def summary(self) -> Summary | None:
        if self._samples < FEWEST_IN_A_SUMMARY:
            return None
        classes = dict(self._classes.most_common(MOST_CLASSES))
        looks = {name: dict(counts) for name, counts in self._looks.items() if counts}
        return Summary(self._samples, classes, dict(self._confidence), looks, self._found)
