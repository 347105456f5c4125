"""Uses labels to find a common setting or a label offset that clearly improves the source's score.

Settings are chosen on some samples, and the best must then win on others.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from edgefleet_builder.checks.image_settings import (
    Settings,
    changed_lines,
    pipeline_with,
    usual_resizes,
    usual_settings,
)
from edgefleet_builder.checks.sound_settings import usual_sounds
from edgefleet_builder.job import Job, prepare
from edgefleet_builder.metrics import Observation
from edgefleet_common.errors import ModelError
from edgefleet_targets.tasks import Predictions

FIRST_ROUND, SECOND_ROUND, LAST_ROUND = 16, 48, 240  # Samples.
FINALISTS = 4
GROUPS = 12
T99 = 2.72  # One-sided, for twelve groups.
NEAR_CHANCE = 0.1  # Of the way from chance to a good score.


@dataclass(frozen=True)
class _Change:
    settings: Settings | None
    offset: int = 0


def is_near_chance(job: Job, score: float, answers: Iterable[Predictions]) -> bool:
    """Whether a score is little better than guessing.

    `answers` are some of those that gave the score. They are read only if it is low.
    """

    def is_near(chance: float) -> bool:
        return score - chance < NEAR_CHANCE * (job.task.good_score - chance)

    chance = job.truths.chance
    if is_near(chance) and job.truths.classes is not None:
        # The data may hold only a few of the model's classes, and then a guess can miss them all.
        classes = set(job.truths.classes)
        chance *= float(np.mean([bool(it) and it[0].index in classes for it in answers]))
    return is_near(chance)


def setting_that_scores_better(job: Job, score: float) -> str | None:
    """Returns a sentence that names a clearly better setting, or None if there is none."""
    least_gain, trials = job.task.clear_gain, _Trials(job)
    if score > 100 - least_gain or job.truths.has_one_class:
        return None
    order = job.truths.mixed_order(len(job.evaluation.samples))
    image, audio = job.reference.spec.image, job.reference.spec.audio
    others: Sequence[Settings | None] = usual_sounds(audio) if audio else [None]
    if image:
        others = [*usual_settings(image), *usual_resizes(image)[1:]]
    own, tuning = _Change(image or audio), order[:SECOND_ROUND]
    changes = [_Change(it, offset) for it in others for offset in (0, 1, -1)]
    finalists = trials.ranked(changes, order[:FIRST_ROUND])[:FINALISTS]
    best = trials.ranked([own, *finalists], tuning)[0]
    if best == own:
        return None
    fresh = order[SECOND_ROUND:][:LAST_ROUND]
    picks = fresh if len(fresh) >= SECOND_ROUND else order
    offset_alone = _Change(own.settings, best.offset)
    if best.offset and not trials.wins(best, offset_alone, picks):
        best = offset_alone
    before, after = trials.score(own, picks), trials.score(best, picks)
    if after - before < least_gain or not trials.wins(best, own, picks):
        return None
    return (
        f"With {' and '.join(trials.lines(best))}, it scores {after:.0f} on {len(picks)} of the "
        f"samples, against {before:.0f} now."
    )


class _Trials:
    """Scores the source model under changed settings, and keeps its outputs for reuse."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._seen: dict[tuple[Settings | None, int], Observation] = {}

    def ranked(self, changes: Sequence[_Change], picks: Sequence[int]) -> list[_Change]:
        """Sorts the changes by their score, best first.

        Each changed line of the spec costs some points, because on so few samples a small gain is
        luck. Each class counts alike, or a setting that always gives the commonest one would win.
        """
        cost, groups = self._job.task.clear_gain / 4, self._job.truths.by_class(picks)
        tried = self._job.progress.track(changes, "trying other settings")
        worth = {
            it: fmean(self.score(it, group) for group in groups) - cost * len(self.lines(it))
            for it in tried
        }
        return sorted(worth, key=worth.__getitem__, reverse=True)

    def wins(self, change: _Change, other: _Change, picks: Sequence[int]) -> bool:
        """Whether `change` scores significantly better than `other`.

        The test is paired, over groups of samples, because mAP is not a mean over samples.
        """
        # In their own order the classes take turns, and a group might hold only one.
        picks = np.random.RandomState(0).permutation(picks).tolist()
        groups = [picks[start::GROUPS] for start in range(min(GROUPS, len(picks)))]
        gains = np.array([self.score(change, it) - self.score(other, it) for it in groups])
        return len(gains) > 2 and bool(gains.mean() > T99 * gains.std(ddof=1) / len(gains) ** 0.5)

    def score(self, change: _Change, picks: Sequence[int]) -> float:
        job = self._job
        pipeline, metric = pipeline_with(job, change.settings), job.metric
        try:
            for index in (it for it in picks if (change.settings, it) not in self._seen):
                given = prepare(pipeline, job.evaluation.samples[index])
                outputs = pipeline.outputs(given)
                self._seen[change.settings, index] = metric.observe(outputs, given.geometry)
        except ModelError:  # Pixels far out of range may overflow.
            return 0.0
        seen = [self._seen[change.settings, index] for index in picks]
        shifted = replace(job, truths=job.truths.part(picks, change.offset)).metric
        return shifted.score(zip(seen, seen, strict=True)).score

    def lines(self, change: _Change) -> list[str]:
        job, spec = self._job, self._job.reference.spec
        lines = changed_lines(spec.image or spec.audio, change.settings)
        if change.offset and job.truths.by_name:  # An offset would fix the score, not the names.
            lines.append(f"each label one line {'later' if change.offset > 0 else 'earlier'}")
        elif change.offset:
            lines.append(
                f"label_offset = {job.spec.data.label_offset + change.offset} under [data]"
            )
        return lines
