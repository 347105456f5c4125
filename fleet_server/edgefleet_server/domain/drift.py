"""Detects drift: a camera's or a device's inputs moving away from their own past. No I/O.

Drift says that the world changed, not that the model broke. So it alerts and never rolls back.

A site looks different by day and by night, so its past is a few *scenes*, and the latest inputs
need be like only one of them. What a model says comes and goes with every passer-by, so that is
judged an hour at a time, once a whole day is known.

A model that was made smaller for one scene is also held against the pictures that it was judged on.
No other look is ever learnt for it, as nothing shows that it works there.
"""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import accumulate

import msgspec
from msgspec.structs import replace

from edgefleet_ota.summary import LOOKS, look_bin
from edgefleet_server.domain.stats import Stats, mean_bin, merged

WINDOW = 50  # Requests that are judged together.
SETTLED = 4 * WINDOW
WINDOWS_IN_A_ROW = 2  # Unlike any scene. One may be a person in front of the lens.
HOUR, DAY = 3600, 86_400
MAX_SCENES = 24
MAX_KEPT = 2000  # Samples in a scene. Then it is fixed, so that a slow change cannot drag it.
MIN_SHIFT = 0.15  # Of a distribution, beyond what chance explains.
LEEWAY, MIN_LEEWAY = 0.2, 1.4  # Of the mean bin, which is about 1.4 times the level; in bins.
MIN_CLASS_SHIFT = 0.4
MOST_OUTSIDE = 0.8  # Of a window, outside the looks that a model was made for.
_KOLMOGOROV = 1.95  # Passed by chance once in a thousand.
_WORDS = {
    "brightness": ("Its pictures are darker", "Its pictures are brighter"),
    "contrast": ("Its pictures have less contrast", "Its pictures have more contrast"),
    "sharpness": ("Its pictures are more blurred", "Its pictures are sharper or noisier"),
    "loudness": ("Its sound is quieter", "Its sound is louder"),
    "pitch": ("Its sound is lower or more muffled", "Its sound is higher or hisses more"),
    "clipping": ("Its sound clips less", "Its sound clips more"),
    "readings": ("Its readings vary less", "Its readings lie further from the usual ones"),
    "confidence": ("The model is less sure", "The model is surer"),
}

Ranges = Sequence[tuple[float, float]]  # Of each of a picture's looks.


class Track(msgspec.Struct, frozen=True, omit_defaults=True):
    """The past of one kind of measure: how the inputs look, or what the model says of them."""

    scenes: tuple[Stats, ...] = ()
    open: Stats = Stats()  # Gathered, and not yet judged.
    opened: float = 0
    last: Stats = Stats()  # The window before.
    unlike: int = 0  # Windows in a row.
    unlike_since: float = 0
    found: tuple[str, ...] = ()  # While it drifts.


class History(msgspec.Struct, frozen=True, omit_defaults=True):
    """The past of one source of inputs, under one release."""

    version: str
    began: float = 0
    looks: Track = Track()
    answers: Track = Track()
    drifting: bool = False


def advance(
    history: History | None, version: str, stats: Stats, now: float, made_for: Ranges = ()
) -> History:
    if history is None or history.version != version or not history.began:
        history = History(version, now)
    began = min(history.began, now)  # A wrong clock may have put it far ahead.
    young = now - began < DAY
    looks, answers = history.looks, history.answers
    if stats.looks:
        looks = _gather(looks, Stats(summarised=stats.summarised, looks=stats.looks), now)
    if looks.open.summarised >= WINDOW:
        settling = sum(it.summarised for it in looks.scenes) < SETTLED
        # In the first day, a change by small steps is taken for dusk or dawn.
        gradual = young and not looks.unlike and not find_drift(looks.last, looks.open)
        looks = _judge(looks, now, learn=settling or gradual, faults=_outside(made_for, looks.open))
    if stats.classes or stats.scans:
        said = Stats(
            summarised=stats.summarised, classes=stats.classes, confidence=stats.confidence
        )
        answers = _gather(answers, said, now)
    if answers.open.summarised >= WINDOW and now - answers.opened >= HOUR:
        settling = sum(it.summarised for it in answers.scenes) < SETTLED
        answers = _judge(answers, now, learn=young or settling)
    return History(version, began, looks, answers, bool(looks.found or answers.found))


def find_drift(past: Stats, seen: Stats) -> list[str]:
    """Returns a sentence for each measure that has moved."""
    found = [
        f"{_WORDS[name][shift < 0]} (a shift of {abs(shift):.2f})."
        for name, (shift, limit) in shifts(past, seen).items()
        if abs(shift) > limit
    ]
    for index, count in seen.classes.items() if past.summarised else ():
        now, usual = count / seen.summarised, past.classes.get(index, 0) / past.summarised
        if now - usual > MIN_CLASS_SHIFT + _chance(past.summarised, seen.summarised) / 2:
            found.append(f"Class {index} is {now:.0%} of its answers, against {usual:.0%}.")
    return found


def with_label(sentence: str, labels: Sequence[str]) -> str:
    """Names the class that a sentence of `find_drift` gives by its number."""
    found = re.match(r"Class (\d+)", sentence)
    if not found or int(found[1]) >= len(labels):
        return sentence
    return f"{labels[int(found[1])][:60]!r}{sentence[found.end() :]}"


def shifts(past: Stats, seen: Stats) -> dict[str, tuple[float, float]]:
    """Returns how far each measure of the inputs, and confidence, has moved and may move."""
    ours, theirs = ({**it.looks, "confidence": it.confidence} for it in (past, seen))
    pairs = {name: (ours.get(name, {}), theirs.get(name, {})) for name in _WORDS}
    return {
        name: (_largest_gap(a, b), MIN_SHIFT + _chance(sum(a.values()), sum(b.values())))
        for name, (a, b) in pairs.items()
        if sum(a.values()) and sum(b.values())
    }


def _gather(track: Track, stats: Stats, now: float) -> Track:
    opened = min(track.opened, now) if track.open.summarised else now
    return replace(track, open=merged([track.open, stats]), opened=opened)


def _outside(made_for: Ranges, seen: Stats) -> list[str]:
    found = []
    for name, (low, high) in zip(LOOKS, made_for, strict=False):
        counts = seen.looks.get(name, {})
        below = sum(count for at, count in counts.items() if at < look_bin(low))
        above = sum(count for at, count in counts.items() if at > look_bin(high))
        if below + above > MOST_OUTSIDE * sum(counts.values()):
            words = _WORDS[name][above > below]
            found.append(f"{words} than in the scene that the model was made for.")
    return found


def _judge(track: Track, now: float, *, learn: bool, faults: Sequence[str] = ()) -> Track:
    window, scenes = track.open, list(track.scenes)
    differences = [list(faults)] if faults else [find_drift(scene, window) for scene in scenes]
    if [] in differences:
        if scenes[at := differences.index([])].summarised < MAX_KEPT:
            scenes[at] = merged([scenes[at], window])
        if track.found and now - track.unlike_since >= HOUR:
            scenes.append(track.last)  # It lasted, and passed by itself: the lights were off.
    elif learn and not faults:
        scenes.append(window)
    else:
        unlike = track.unlike + 1
        nearest = min(differences, key=len)
        found = tuple(nearest) if unlike >= WINDOWS_IN_A_ROW else ()
        since = track.unlike_since if track.unlike else now
        return Track(track.scenes, last=window, unlike=unlike, unlike_since=since, found=found)
    if len(scenes) > MAX_SCENES:
        scenes.remove(min(scenes[:-1], key=lambda it: it.summarised))
    return Track(tuple(scenes), last=window)


def _chance(first: int, second: int) -> float:
    return _KOLMOGOROV * math.sqrt(1 / first + 1 / second)


def _largest_gap(a: Mapping[int, int], b: Mapping[int, int]) -> float:
    """Returns the Kolmogorov-Smirnov distance, positive where `b` lies lower.

    A fixed camera's values lie so close together that any passer-by would move them all. So a
    narrow `a` is taken to be as wide as `LEEWAY`.
    """
    centre = mean_bin(a)
    spread = math.sqrt(sum(n * (at - centre) ** 2 for at, n in a.items()) / sum(a.values()))
    slack = max(0, round(max(LEEWAY * centre, MIN_LEEWAY) - 1.5 * spread))
    bins = range(min(*a, *b, 255), max(*a, *b, 0) + 1)
    ours, theirs = (
        list(accumulate(it.get(at, 0) / total for at in bins))
        for it, total in ((a, sum(a.values())), (b, sum(b.values())))
    )
    lower, higher = (
        max([0, *(here - there for here, there in zip(first, second[slack:], strict=False))])
        for first, second in ((theirs, ours), (ours, theirs))
    )
    return lower if lower >= higher else -higher
