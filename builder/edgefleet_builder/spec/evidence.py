"""Chooses among the usual ways to prepare a picture, by how the model answers sample data.

Settings race on more and more samples, and one that is clearly behind the leader drops out. With
labels, a setting's merit is how right its answers are. Without, it is how sure they are, and how
well they hold when the picture is cropped.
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
CLEARLY = 2.5  # Standard errors.
SAME_ANSWERS = 0.02  # A mean distance.
CROP = {"resize": "crop", "crop_fraction": 0.75}
SURENESS_ALONE = 0.1  # What a sure answer is worth that does not hold at all.
# A classifier that rightly gives one class would lose to a wrong setting that scatters its answers.
LEAST_CLASSES = 8
KEYS = {  # Each that a spec may leave unset, with those that go with it.
    "color": ("color",),
    "range": ("range", "mean", "std"),
    "resize": ("resize", "crop_fraction", "anchor"),
}


@dataclass(frozen=True)
class Evidence:
    summary: str
    keys: dict[str, Any] = field(default_factory=dict)  # Of `[input]`.
    label_offset: int = 0


class _Setting(NamedTuple):
    image: ImageSpec
    offset: int = 0

    def value(self, key: str) -> object:
        """A mean or a deviation follows the colour order."""
        values = (getattr(self.image, name) for name in KEYS[key])
        return [sorted(it) if isinstance(it, tuple) else it for it in values]


def weigh_settings(job: Job, unset: Set[str]) -> Evidence:
    """A key that is not `unset` keeps its value, unless the samples are clearly against it."""
    start = job.reference.spec.image
    if start is None or not TASKS.find(job.spec.task).has_classes:
        return Evidence("Samples cannot show which settings suit this task.")
    if job.truths.has_one_class:
        return Evidence("The samples are all of one class, which a wrong setting may give too.")
    race, own = _Race(job), _Setting(start)
    images = usual_settings(start)
    if job.source.inputs[0].dtype in ("uint8", "int8"):
        images = [it for it in images if changed_keys(start, it).keys() <= {"color"}]
    offsets = (0, 1, -1) if job.metric.labelled and not job.truths.by_name else (0,)
    levels = race.run([_Setting(it, offset) for offset in offsets for it in images])
    levels = _keeping(levels, own, {"color", "range"} - unset)
    images = usual_resizes(levels[0].image)
    if job.task.may_find_nothing:  # What lies at the edges must be found too.
        images = [it for it in images if it.resize != "crop"]
    resizes = race.run([_Setting(it, levels[0].offset) for it in images], under_crop=False)
    best, *_ = resizes = _keeping(resizes, own, {"resize"} - unset)
    tried = f"The usual settings were tried on {race.most} samples"
    if doubt := race.doubt(best):
        return Evidence(f"{tried}, but {doubt}.")
    rivals = {"color": levels, "range": levels, "resize": resizes}
    told = [key for key in KEYS if key not in unset or race.settles(rivals[key], key)]
    named = {name for key in told for name in KEYS[key]} & (
        changed_keys(start, best.image).keys() | unset
    )
    keys = {name: getattr(best.image, name) for name in named}
    summary = f"{tried}, {'with' if job.metric.labelled else 'without'} labels."
    if unclear := [key for key in KEYS if key not in told]:
        summary += f" Labels would settle {' and '.join(unclear)}."
    return Evidence(summary, keys, best.offset)


def _keeping(settings: list[_Setting], own: _Setting, keys: Set[str]) -> list[_Setting]:
    return [it for it in settings if all(it.value(k) == own.value(k) for k in keys)] or settings


class _Race:
    def __init__(self, job: Job) -> None:
        self._job, self._task = job, job.reference.task
        self._order = job.truths.mixed_order(len(job.evaluation.samples))
        self._answers: dict[ImageSpec, list[Predictions]] = {}
        self._sizes: dict[int, tuple[int, int]] = {}
        self.most = 0  # Samples in the longest round so far.

    def run(self, settings: list[_Setting], *, under_crop: bool = True) -> list[_Setting]:
        """Those that stay in, the best first. Of equals, the earlier one leads.

        Whether answers hold `under_crop` is no fair test of resizes: it favours cropping.
        """
        for count in sorted({min(count, len(self._order)) for count in ROUNDS}):
            self.most = max(self.most, count)
            tried = self._job.progress.track(settings, f"trying settings on {count} samples")
            merits = {it: self._merits(it, count, under_crop) for it in tried}
            settings = sorted(merits, key=lambda it: -round(merits[it].mean(), 4))
            settings = [it for it in settings if not _is_clear(merits[settings[0]] - merits[it])]
            if len(settings) == 1:
                break
        return settings

    def doubt(self, best: _Setting) -> str | None:
        """Why even the best setting shows nothing."""
        answers = self._answer(best.image, self.most)
        if not any(answers):
            return "it found nothing with any"
        if self._job.metric.labelled:
            shares = map(self._task.agreement, self._truths(best, self.most), answers)
            score = 100 * float(np.mean([it for it in shares if it is not None]))
            return "each scored near chance" if is_near_chance(self._job, score, answers) else None
        if self._job.task.may_find_nothing or len(_first_classes(answers)) >= LEAST_CLASSES:
            return None
        return "with so few classes in the answers, only labels can tell them apart"

    def settles(self, settings: Sequence[_Setting], key: str) -> bool:
        """With labels the leader serves: it is as right as any. Without, rivals must not matter."""
        best, *others = settings
        return self._job.metric.labelled or all(
            self._distances(best.image, it.image, self.most).mean() < SAME_ANSWERS
            for it in others
            if it.value(key) != best.value(key)
        )

    def _merits(self, setting: _Setting, count: int, under_crop: bool) -> NDArray[np.float64]:
        answers = self._answer(setting.image, count)
        if self._job.metric.labelled:
            pairs = zip(self._truths(setting, count), answers, strict=True)
            return self._weights(count) * [1 - self._task.distance(*pair) for pair in pairs]
        cropped = msgspec.structs.replace(setting.image, **CROP) if under_crop else setting.image
        steady = 1 + SURENESS_ALONE - self._distances(setting.image, cropped, count)
        common = _first_classes(answers)  # Wrong settings often give one class, and surely.
        sure = [it[0].score / common[it[0].index] if it else 0 for it in answers]
        return np.asarray(sure * steady, np.float64)

    def _weights(self, count: int) -> NDArray[np.float64]:
        """Each class counts alike, or a setting that always gives the commonest one would win."""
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
    return bool(lead.mean() > CLEARLY * error + 1e-4)
