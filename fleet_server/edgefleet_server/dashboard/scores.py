"""Two releases' own scores side by side, and whether one may be subtracted from the other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from edgefleet_ota.manifest import Manifest, Scores

_ON_LABELS = ("top-1", "mAP")  # A release of 0.1.0 says so only by its metric.


@dataclass(frozen=True)
class ScorePair:
    target: str
    new: Scores
    old: Scores | None = None  # None if the other release was not built for the target.
    change: float | None = None  # In points.
    caveat: str = ""


def is_unlabelled(scores: Scores) -> bool:
    """Whether they only say how well an artifact agrees with its source model."""
    return not (scores.labelled or scores.metric in _ON_LABELS)


def pair_up(new: Sequence[Manifest], old: Sequence[Manifest]) -> list[ScorePair]:
    others: Mapping[str, Manifest] = {it.target.name: it for it in old}
    return [_pair(it, others.get(it.target.name)) for it in new]


def _pair(new: Manifest, old: Manifest | None) -> ScorePair:
    if old is None:
        return ScorePair(new.target.name, new.scores)
    a, b, change, caveat = old.scores, new.scores, None, ""
    data = new.data.get("evaluation")
    if a.metric != b.metric:
        caveat = "Their metrics differ."
    elif is_unlabelled(a) and is_unlabelled(b):
        caveat = "With no labels, each is scored against its own source model."
    else:
        change = b.score - a.score
        if not data or data != old.data.get("evaluation"):
            caveat = "They may have been scored on different samples."
    return ScorePair(new.target.name, b, a, change, caveat)
