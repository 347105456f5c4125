"""What two releases' answers to the same inputs show, with no labels. No I/O.

No threshold tells a mistake from an honest change. But a mistake can be undone: the old answers
stand in for labels, and some other setting or order of labels then agrees clearly better.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import msgspec
import numpy as np

from edgefleet_ota.comparison import Pair
from edgefleet_targets.tasks import Predictions, Task, label_of

Shares = Sequence[float | None]  # The agreement on each input.


class Correction(NamedTuple):
    """A change to the new release's spec, and the agreement that it would bring."""

    agreement: float
    sentence: str


UNRELATED, ROUNDING = 0.95, 0.005  # Of an output's variation, and of its size.
LEAST_GAIN = 0.05
CLEAR = 2.5  # Standard errors.
FEWEST_INPUTS = 3
FEWEST_VARIED = 8  # Answers outside the old release's usual one, for a collapse to show.


def with_new_names(old: Task, new: Task, answer: Predictions) -> Predictions:
    """Gives an old answer the new release's class names, if the old release has none."""
    if old.labels or not (new.labels and new.has_classes):
        return answer
    return [msgspec.structs.replace(it, label=label_of(it.index, new.labels)) for it in answer]


def shares_of(task: Task, pairs: Sequence[Pair]) -> Shares:
    return [task.agreement(*pair) for pair in pairs]


def mean_of(shares: Shares) -> float | None:
    judged = [it for it in shares if it is not None]
    return fmean(judged) if judged else None


def is_clearly_higher(other: Shares, own: Shares, least_gain: float = LEAST_GAIN) -> bool:
    """Whether `other` beats `own` by McNemar's test. With very few inputs, it must win on all."""
    gains = [
        (1 if a is None else a) - (1 if b is None else b)
        for a, b in zip(other, own, strict=True)
        if (a, b) != (None, None)
    ]
    if len(gains) < FEWEST_INPUTS or fmean(gains) < least_gain:
        return False
    return sum(gains) / math.hypot(*gains) >= min(CLEAR, math.sqrt(len(gains)) - 1e-9)


def correction(
    setting: str, other: Shares, own: Shares, advice: str = "Check its spec."
) -> Correction:
    would = mean_of(other) or 0
    said = f"With {setting} it would agree {would:.0%} with the old release"
    return Correction(would, f"{said}, and it agrees {mean_of(own) or 0:.0%}. {advice}")


def best_correction(*corrections: Correction | None) -> str | None:
    """Names the correction that helps most. Of two that help as much, it names the first."""
    best = max(filter(None, corrections), key=lambda it: round(it.agreement, 1), default=None)
    return best.sentence if best else None


def wrong_order(
    task: Task, old_labels: Sequence[str], pairs: Sequence[Pair], *, typical: bool
) -> Correction | None:
    """Finds another order of labels that would agree clearly better.

    On inputs that are not `typical`, two honest models may differ throughout. So only the old
    release's own order is tried, or one that three classes bear out.
    """
    if not task.has_classes:
        return None
    own = shares_of(task, pairs)
    for setting, renamed in _orders(task, old_labels or task.labels, pairs, typical):
        other = shares_of(task, [(a, b) for (a, _), b in zip(pairs, renamed, strict=True)])
        if is_clearly_higher(other, own):
            confused = Counter(
                it for pair in pairs for it in task.paired_labels(*pair) if it[0] != it[1]
            )
            example = "".join(
                f"It says {now[:60]!r} where that says {was[:60]!r}. "
                for (was, now), _ in confused.most_common(1)
            )
            return correction(setting, other, own, f"{example}Check the order of its labels.")
    return None


def unrelated_values(pairs: Sequence[Pair]) -> str | None:
    """Reports an output that differs from the old one by about as much as that varies.

    Values far from zero agree well one by one, whatever they are.
    """
    if len(pairs) < FEWEST_VARIED:
        return None
    for place, first in enumerate(pairs[0][0]):
        rows = [
            (old[place].values, new[place].values)
            for old, new in pairs
            if min(len(old), len(new)) > place
            and old[place].shape == new[place].shape == first.shape
        ]
        if first.values is None or len(rows) < FEWEST_VARIED:
            continue
        was, now = np.array(rows, np.float64).swapaxes(0, 1)
        missed, varied = np.linalg.norm(now - was), np.linalg.norm(was - was.mean(axis=0))
        if missed > max(UNRELATED * varied, ROUNDING * np.linalg.norm(was)):
            return f"Its {first.label!r} differs by more than the old one varies between samples."
    return None


def collapse(task: Task, pairs: Sequence[Pair]) -> str | None:
    """Reports a release that has one answer for everything, which may still agree well."""
    if not (task.has_classes or task.labels) or not pairs:
        return None
    old, new = ([_found(task, it) for it in side] for side in zip(*pairs, strict=True))
    (usual, _), *_ = Counter(new).most_common(1)
    was, now = (sum(it != usual for it in side) for side in (old, new))
    if was < FEWEST_VARIED or now > was / 10:
        return None
    said = " and ".join(repr(it[:60]) for it in sorted(usual)[:3]) or "nothing"
    return (
        f"It finds {said} in {len(new) - now} of {len(new)} inputs, and the old release "
        f"in {len(old) - was}."
    )


def _found(task: Task, answer: Predictions) -> frozenset[str]:
    counted = [it for it in answer if it.score > task.threshold] if task.threshold else answer[:1]
    return frozenset(it.label for it in counted)


def _orders(
    task: Task, old_labels: Sequence[str], pairs: Sequence[Pair], typical: bool
) -> Iterator[tuple[str, list[Predictions]]]:
    """Yields each other way to name the new answers."""
    shifts = {0: "its labels in the old order"}
    shifts |= dict.fromkeys((1, -1) if typical else (), "its labels moved by one place")
    for shift, setting in shifts.items():
        names = {it.label: label_of(it.index + shift, old_labels) for _, new in pairs for it in new}
        if any(name != other for name, other in names.items()):
            yield setting, [_renamed(new, names) for _, new in pairs]
    if not typical:
        seen = {it for pair in pairs for it in task.paired_labels(*pair)}
        old, new = ({it[side] for it in seen} for side in (0, 1))
        if len(seen) == len(old) >= 3 and old == new:  # The same names, one for one.
            names = {now: was for was, now in seen}
            yield "its labels in another order", [_renamed(it, names) for _, it in pairs]
    else:
        # Each half is renamed by what the other half shows, or any order would seem to gain.
        learnt = [_likeliest_names(task, pairs[half::2]) for half in (1, 0)]
        renamed = [_renamed(new, learnt[at % 2]) for at, (_, new) in enumerate(pairs)]
        yield "its labels in another order", renamed


def _likeliest_names(task: Task, pairs: Sequence[Pair]) -> dict[str, str]:
    """One old name for each new one, so that a class that was split in two is no new order."""
    names: dict[str, str] = {}
    taken = set()
    seen = Counter(it for pair in pairs for it in task.paired_labels(*pair))
    for (was, now), _ in sorted(seen.items(), key=lambda it: (-it[1], it[0][0] != it[0][1])):
        if now not in names and was not in taken:
            names[now] = was
            taken.add(was)
    return names


def _renamed(answer: Predictions, names: Mapping[str, str]) -> Predictions:
    return [msgspec.structs.replace(it, label=names.get(it.label, it.label)) for it in answer]
