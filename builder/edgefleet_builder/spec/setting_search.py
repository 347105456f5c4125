"""Chooses among the common ways to prepare a picture, by how the model answers sample data.

Settings are tried on more and more samples, and one that is clearly behind the best is dropped.
With labels, a setting is rated by how correct its answers are. Without, it is rated by how
confident they are, and how little they change when the picture is cropped.
"""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.checks.accuracy import is_near_chance
from edgefleet_builder.checks.image_settings import (
    changed_keys,
    pipeline_with,
    usual_resizes,
    usual_settings,
)
from edgefleet_builder.job import Job, prepare
from edgefleet_common.errors import ModelError
from edgefleet_targets.preprocess import ImageSpec
from edgefleet_targets.tasks import TASKS, Predictions

ROUNDS = (12, 24, 48, 96)  # Samples.
CLEAR_LEAD = 2.5  # Standard errors.
SAME_ANSWERS = 0.02  # A mean distance.
CROP = {"resize": "crop", "crop_fraction": 0.75}
UNSTEADY_WEIGHT = 0.1  # The weight of a confident answer that a crop changes completely.
# A classifier that rightly gives one class would lose to a wrong setting that scatters its answers.
LEAST_CLASSES = 8
KEYS = {  # Each that a spec may leave unset, with those that go with it.
    "color": ("color",),
    "range": ("range", "mean", "std"),
    "resize": ("resize", "crop_fraction", "anchor"),
}


@dataclass(frozen=True)
class ChosenSettings:
    summary: str
    keys: dict[str, Any] = field(default_factory=dict)  # Of `[input]`.
    label_offset: int = 0


class _Setting(NamedTuple):
    image: ImageSpec
    offset: int = 0

    def value(self, key: str) -> object:
        """Returns a key's values for comparing. Means and deviations are sorted, to ignore BGR."""
        values = (getattr(self.image, name) for name in KEYS[key])
        return [sorted(it) if isinstance(it, tuple) else it for it in values]


def choose_settings(job: Job, unset: Set[str]) -> ChosenSettings:
    """Chooses the keys of `[input]`, and the label offset.

    A key that is not `unset` keeps its value, unless the samples are clearly against it.
    """
    start = job.reference.spec.image
    if start is None or not TASKS.find(job.spec.task).has_classes:
        return ChosenSettings("Samples cannot show which settings suit this task.")
    if job.truths.has_one_class:
        return ChosenSettings(
            "The samples are all of one class, which a wrong setting may give too."
        )
    search, own = _SettingSearch(job), _Setting(start)
    images = usual_settings(start)
    if job.source.inputs[0].dtype in ("uint8", "int8"):
        images = [it for it in images if changed_keys(start, it).keys() <= {"color"}]
    offsets = (0, 1, -1) if job.metric.labelled and not job.truths.by_name else (0,)
    levels = search.run([_Setting(it, offset) for offset in offsets for it in images])
    levels = _with_own_values(levels, own, {"color", "range"} - unset)
    images = usual_resizes(levels[0].image)
    if job.task.may_find_nothing:  # What lies at the edges must be found too.
        images = [it for it in images if it.resize != "crop"]
    resizes = search.run([_Setting(it, levels[0].offset) for it in images], under_crop=False)
    best, *_ = resizes = _with_own_values(resizes, own, {"resize"} - unset)
    tried = f"The usual settings were tried on {search.samples_used} samples"
    if reason := search.why_inconclusive(best):
        return ChosenSettings(f"{tried}, but {reason}.")
    candidates = {"color": levels, "range": levels, "resize": resizes}
    decided = [key for key in KEYS if key not in unset or search.is_decided(candidates[key], key)]
    named = {name for key in decided for name in KEYS[key]} & (
        changed_keys(start, best.image).keys() | unset
    )
    keys = {name: getattr(best.image, name) for name in named}
    summary = f"{tried}, {'with' if job.metric.labelled else 'without'} labels."
    if unclear := [key for key in KEYS if key not in decided]:
        summary += f" Labels would settle {' and '.join(unclear)}."
    return ChosenSettings(summary, keys, best.offset)


def _with_own_values(settings: list[_Setting], own: _Setting, keys: Set[str]) -> list[_Setting]:
    return [it for it in settings if all(it.value(k) == own.value(k) for k in keys)] or settings


class _SettingSearch:
    def __init__(self, job: Job) -> None:
        self._job, self._task = job, job.reference.task
        self._order = job.truths.mixed_order(len(job.evaluation.samples))
        self._answers: dict[ImageSpec, list[Predictions]] = {}
        self._sizes: dict[int, tuple[int, int]] = {}
        self.samples_used = 0  # Samples in the longest round so far.

    def run(self, settings: list[_Setting], *, under_crop: bool = True) -> list[_Setting]:
        """Returns the settings that were not dropped, best first. A tie keeps their order.

        Turn `under_crop` off to compare resizes: that test favours the one that crops.
        """
        for count in sorted({min(count, len(self._order)) for count in ROUNDS}):
            self.samples_used = max(self.samples_used, count)
            tried = self._job.progress.track(settings, f"trying settings on {count} samples")
            ratings = {it: self._ratings(it, count, under_crop) for it in tried}
            settings = sorted(ratings, key=lambda it: -round(ratings[it].mean(), 4))
            settings = [it for it in settings if not _is_clear(ratings[settings[0]] - ratings[it])]
            if len(settings) == 1:
                break
        return settings

    def why_inconclusive(self, best: _Setting) -> str | None:
        """Says why even the best setting proves nothing, or returns None."""
        answers = self._answer(best.image, self.samples_used)
        if not any(answers):
            return "it found nothing with any"
        if self._job.metric.labelled:
            shares = map(self._task.agreement, self._truths(best, self.samples_used), answers)
            score = 100 * float(np.mean([it for it in shares if it is not None]))
            return "each scored near chance" if is_near_chance(self._job, score, answers) else None
        if self._job.task.may_find_nothing or len(_first_classes(answers)) >= LEAST_CLASSES:
            return None
        return "with so few classes in the answers, only labels can tell them apart"

    def is_decided(self, settings: Sequence[_Setting], key: str) -> bool:
        """Whether the best setting decides the key.

        With labels it does, as it is as correct as any. Without, each remaining setting with
        another value must give the same answers.
        """
        best, *others = settings
        return self._job.metric.labelled or all(
            self._distances(best.image, it.image, self.samples_used).mean() < SAME_ANSWERS
            for it in others
            if it.value(key) != best.value(key)
        )

    def _ratings(self, setting: _Setting, count: int, under_crop: bool) -> NDArray[np.float64]:
        answers = self._answer(setting.image, count)
        if self._job.metric.labelled:
            pairs = zip(self._truths(setting, count), answers, strict=True)
            return self._weights(count) * [1 - self._task.distance(*pair) for pair in pairs]
        cropped = msgspec.structs.replace(setting.image, **CROP) if under_crop else setting.image
        steady = 1 + UNSTEADY_WEIGHT - self._distances(setting.image, cropped, count)
        common = _first_classes(answers)  # Wrong settings often give one class, and surely.
        sure = [it[0].score / common[it[0].index] if it else 0 for it in answers]
        return np.asarray(sure * steady, np.float64)

    def _weights(self, count: int) -> NDArray[np.float64]:
        """Weighs each class alike, or a setting that always gives the commonest would win."""
        picks = self._order[:count]
        groups = self._job.truths.by_class(picks)
        sizes = {index: len(group) for group in groups for index in group}
        return np.array([count / len(groups) / sizes[index] for index in picks])

    def _distances(self, a: ImageSpec, b: ImageSpec, count: int) -> NDArray[np.float64]:
        return np.array([*map(self._task.distance, self._answer(a, count), self._answer(b, count))])

    def _truths(self, setting: _Setting, count: int) -> list[Predictions]:
        job, picks = self._job, self._order[:count]
        truths = job.truths.part(picks, setting.offset)
        return [
            job.task.true_answer(truths, place, job.labels, self._sizes[index]) or []
            for place, index in enumerate(picks)
        ]

    def _answer(self, image: ImageSpec, count: int) -> list[Predictions]:
        answers, pipeline = self._answers.setdefault(image, []), pipeline_with(self._job, image)
        for index in self._order[len(answers) : count]:
            given = prepare(pipeline, self._job.evaluation.samples[index])
            assert given.geometry is not None
            self._sizes[index] = given.geometry.y.source, given.geometry.x.source
            try:
                answers.append(pipeline.answer(given))
            except ModelError:  # Pixels far out of range may overflow.
                answers.append([])
        return answers[:count]


def _first_classes(answers: Sequence[Predictions]) -> Counter[int]:
    return Counter(answer[0].index for answer in answers if answer)


def _is_clear(lead: NDArray[np.float64]) -> bool:
    error = lead.std(ddof=1) / len(lead) ** 0.5 if len(lead) > 2 else np.inf
    return bool(lead.mean() > CLEAR_LEAD * error + 1e-4)
