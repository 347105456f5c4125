"""What labelled samples show of two releases. No I/O."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean, pstdev

from msgspec.structs import replace

from edgefleet_ota.comparison import FEWEST_SAMPLES, Check, Pair
from edgefleet_ota.manifest import Part
from edgefleet_targets.tasks import Predictions, Task
from edgefleet_targets.tasks.truths import has_place

SIGNIFICANT, BEYOND_DOUBT = 1.96, 3  # Standard errors.
FEWEST_LOST, FEWEST_GAINED = 8, 3  # Samples.
NOISE = 0.015  # What two quantisations of one model may differ by.
MOST_LOST = 0.05  # Labels vouch for a release only if they rule out a loss of this much.
MOST_LOST_TO_A_THRESHOLD = 1 / 3  # Of the score.
COARSE_POINTS = 5
NO_SCORE = "They share no labelled samples."

Rights = tuple[float, float]  # How right the old release and the new were on one input.


def check_rightness(old: Sequence[float], new: Sequence[float], inputs: str) -> Check:
    """Compares how right each release was on each input. It passes only on clear evidence."""
    losses = [a - b for a, b in zip(old, new, strict=True)]
    loss, error = fmean(losses), pstdev(losses) / math.sqrt(len(losses))
    said = (
        f"On {len(losses)} labelled {inputs} it is {100 * fmean(new):.1f}% right, and the old "
        f"release {100 * fmean(old):.1f}%."
    )
    # A rare class can be lost whole for less than the noise, but not without a clear sign.
    is_clear = sum(losses) >= FEWEST_LOST and loss > BEYOND_DOUBT * error
    if is_clear or (loss > NOISE and loss > SIGNIFICANT * error and len(losses) > 3):
        return Check("score", "fail", f"{said} That is significantly worse.")
    if len(losses) >= FEWEST_SAMPLES and (loss <= NOISE or loss + SIGNIFICANT * error < MOST_LOST):
        return Check("score", "pass", said)
    return Check("score", "not judged", f"{said} They are too few to settle it.")


def check_labelled(
    old: Task, new: Task, pairs: Sequence[Pair], truths: Sequence[Predictions]
) -> Check:
    """How right each release is, by label name."""
    old = old if old.has_classes else new  # Or else each would measure in its own units.

    def rights(least: float) -> list[Rights]:
        return [
            (rightness(old, truth, pair[0], least), rightness(new, truth, pair[1], least))
            for pair, truth in zip(pairs, truths, strict=True)
        ]

    return check_at_thresholds((old.threshold, new.threshold), rights, "samples")[0]


def check_at_thresholds(
    thresholds: tuple[float, float], rights: Callable[[float], Sequence[Rights]], inputs: str
) -> tuple[Check, Sequence[Rights]]:
    """Gives the check with the figures that decided it. `rights` takes a least score.

    A threshold trades missed objects for false ones, which is the user's choice. So both are
    scored at the stricter threshold, and as they serve only to catch one that leaves little.
    """
    deciding = rights(0)
    if thresholds[0] != thresholds[1]:
        old, new = map(fmean, zip(*deciding, strict=True))
        if new < (1 - MOST_LOST_TO_A_THRESHOLD) * old:
            inputs += ", at its own threshold,"
        else:
            deciding = rights(stricter := max(thresholds))
            inputs += f", at a threshold of {stricter:g},"
    return check_rightness([a for a, _ in deciding], [b for _, b in deciding], inputs), deciding


def is_better(old: Task, new: Task, pairs: Sequence[Pair], truths: Sequence[Predictions]) -> bool:
    old = old if old.has_classes else new
    gains = (
        rightness(new, truth, pair[1]) - rightness(old, truth, pair[0])
        for pair, truth in zip(pairs, truths, strict=True)
    )
    return sum(gains) >= FEWEST_GAINED


def check_build_scores(old: Part, new: Part) -> Check | None:
    """Compares the builds' own scores, where both were scored on the same labelled data.

    They are not paired, so only a wide gap counts.
    """
    a, b, data = old.scores, new.scores, new.data.get("evaluation")
    if not (b.labelled and data and data == old.data.get("evaluation") and a.metric == b.metric):
        return None
    said = (
        f"On the same {b.samples} samples its {b.metric} is {b.score:.1f}, against {a.score:.1f}."
    )
    spread = sum(it.score * (100 - it.score) for it in (a, b)) / max(b.samples, 1)
    if a.score - b.score > max(COARSE_POINTS, SIGNIFICANT * math.sqrt(spread)):
        return Check("score", "fail", f"{said} That is significantly worse.")
    settled = b.score >= a.score - 100 * NOISE and b.samples >= FEWEST_SAMPLES
    return Check("score", "pass" if settled else "not judged", said)


def rightness(task: Task, truth: Predictions, answer: Predictions, least: float = 0) -> float:
    """How right one answer is. To find nothing where there is nothing is right.

    Where answers have places and the truth has none, it only names classes that are present.
    """
    answer = [it for it in answer if it.score > least] if least else answer
    if truth and task.has_classes and not (task.labels_name_the_output or has_place(truth[0])):
        present = {it.label for it in truth}
        return len(present.intersection(it.label for it in answer)) / len(present)
    if not any(it.keypoints for it in truth):  # Its boxes can still be judged.
        answer = [replace(it, keypoints=None) if it.keypoints else it for it in answer]
    share = task.rightness(truth, answer)
    return 1.0 if share is None else share
