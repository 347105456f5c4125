"""Sanity checks, which refuse a source that does not do what any working model does.

Each check has a name. Listing it in `accept`, under `[checks]` in the spec, turns it off.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from edgefleet_builder.checks.accuracy import is_near_chance, setting_that_scores_better
from edgefleet_builder.checks.columns import swap_that_scores_better, unlike_training
from edgefleet_builder.checks.image_settings import changed_lines, pipeline_with, usual_settings
from edgefleet_builder.data.samples import Sample
from edgefleet_builder.job import Job, prepare
from edgefleet_builder.spec import Check, how_to_accept
from edgefleet_common.errors import InputError, ModelError
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.preprocess import ImageSpec
from edgefleet_targets.tasks import Predictions
from edgefleet_targets.tensors import Tensors

TRIED_SAMPLES, MOST_TRIED_SAMPLES = 16, 48
SCORE_MARGIN = 0.02  # A quantised score may round to a little over 1.
SAME_VALUE = 1e-5  # Relative.


def check_source(job: Job, score: float) -> None:
    """Raises InputError for the first fault. Faults that best show their cause come first."""
    accepted = job.spec.checks.accept
    checks_score = job.metric.labelled and "low-score" not in accepted
    summary = f"The source model's {job.metric.name} is {score:.1f}"
    if near_chance := checks_score and is_near_chance(job, score, _answers(job)):
        summary += ", which is near chance"
    if "score-range" not in accepted:
        _check_scores(job)
    if "unnamed-class" not in accepted and job.labels and job.task.may_find_nothing:
        _check_classes_are_named(job)
    if "other-processing" not in accepted and (problem := unlike_training(job)):
        raise _refusal("other-processing", problem)
    searches = (swap_that_scores_better, setting_that_scores_better) if checks_score else ()
    if setting := next(filter(None, (it(job, score) for it in searches)), None):
        raise _refusal("low-score", f"{summary}. {setting} Correct the spec.")
    if "no-detections" not in accepted and job.task.may_find_nothing:
        _check_finds_something(job)
    if "constant-outputs" not in accepted:
        _check_varies(job)
    if near_chance:
        raise _refusal(
            "low-score", f"{summary}. Check the labels, and {_table(job)} against its training."
        )


def _check_scores(job: Job) -> None:
    pipeline = job.reference
    for sample in _evenly_spaced(job.evaluation.samples):
        given = prepare(pipeline, sample)
        scores = job.task.scores(pipeline, pipeline.outputs(given), given.geometry)
        if scores.size and (scores.min() < -SCORE_MARGIN or scores.max() > 1 + SCORE_MARGIN):
            problem = (
                f"The source model's scores for {sample.name} run from {scores.min():.3g} to "
                f"{scores.max():.3g}, but a score lies between 0 and 1."
            )
            raise _refusal("score-range", f"{problem} {job.task.advice_on_scores}")


def _check_classes_are_named(job: Job) -> None:
    pipeline, count = job.reference, len(job.labels)
    for sample in _evenly_spaced(_all_samples(job), MOST_TRIED_SAMPLES):
        given = prepare(pipeline, sample)
        if (
            index := job.task.highest_class(pipeline, pipeline.outputs(given), given.geometry)
        ) >= count:
            raise _refusal(
                "unnamed-class",
                f"The source model gives the class {index} for {sample.name}, but its {count} "
                f"labels end at class {count - 1}, so other names may be shifted too. Give a label "
                "for each number from 0, with ??? for the background or an unused one.",
            )


def _answers(job: Job) -> Iterator[Predictions]:
    for sample in _evenly_spaced(job.evaluation.samples, MOST_TRIED_SAMPLES):
        yield job.reference.answer(prepare(job.reference, sample))


def _check_finds_something(job: Job) -> None:
    """Refuses a detector that finds nothing in any sample.

    Synthetic inputs may hold nothing to find. They count only if the usual settings of the model's
    family find something in them.
    """
    own, samples = job.reference.spec.image, _all_samples(job)
    tracked = job.progress.track(samples, "checking the source model")
    if own is None or any(_best_scores(job.reference, tracked)):
        return
    tried = _evenly_spaced(samples)
    others = usual_settings(own)
    if usual := job.task.family_picture(job.source, job.reference):
        others = [usual, *others] if job.has_data else [usual]
    elif not job.has_data:
        return
    found = {it: list(_best_scores(pipeline_with(job, it), tried)) for it in others}
    best = usual if usual and any(found[usual]) else max(found, key=lambda it: sum(found[it]))
    advice = "Check [input] and the decoder, and that some samples show what it should find."
    if count := np.count_nonzero(found[best]):
        advice = f"{_describe_change(own, best)} it finds something in {count} of {len(tried)}."
    elif not job.has_data:
        return
    kind = "samples" if job.has_data else "synthetic inputs"
    problem = f"The source model finds nothing in any of the {len(samples)} {kind}."
    raise _refusal("no-detections", f"{problem} {advice}")


def _best_scores(pipeline: Pipeline, samples: Iterable[Sample]) -> Iterator[float]:
    for sample in samples:
        try:
            answer = pipeline.answer(prepare(pipeline, sample))
        except ModelError:  # Pixels far out of range may overflow.
            answer = []
        yield answer[0].score if answer and pipeline.task.signals(answer).found != 0 else 0.0


def _check_varies(job: Job) -> None:
    may_be_silent = job.task.may_find_nothing or job.task.is_raw or not job.source.is_float
    samples = _all_samples(job)
    if (may_be_silent and not job.has_data) or _varies(job.reference, samples):
        return
    if len({it for data in (job.evaluation, job.calibration) if data for it in data.digests}) < 2:
        return
    advice = f"Check {_table(job)} against its training, and that the export holds its weights."
    if own := job.reference.spec.image:
        others = (
            it
            for it in usual_settings(own)
            if _varies(pipeline_with(job, it), _evenly_spaced(samples))
        )
        if other := next(others, None):
            advice = f"{_describe_change(own, other)} they vary."
    problem = f"The source model gives the same outputs for all {len(samples)} samples."
    raise _refusal("constant-outputs", f"{problem} {advice}")


def _varies(pipeline: Pipeline, samples: Sequence[Sample]) -> bool:
    outputs = (pipeline.outputs(prepare(pipeline, sample)) for sample in samples)
    first = next(outputs)
    return not all(_same(first, other) for other in outputs)


def _same(a: Tensors, b: Tensors) -> bool:
    return all(
        a[name].shape == b[name].shape
        and np.allclose(a[name], b[name], rtol=SAME_VALUE, atol=0, equal_nan=True)
        for name in a
    )


def _all_samples(job: Job) -> list[Sample]:
    apart = job.calibration is not job.evaluation and job.calibration
    return [*job.evaluation.samples, *(apart.samples if apart else ())]


def _evenly_spaced(samples: Sequence[Sample], count: int = TRIED_SAMPLES) -> list[Sample]:
    return list(samples[:: -(-len(samples) // count)])


def _table(job: Job) -> str:
    if job.reference.spec.rows:
        return "[rows]"
    return "[audio]" if job.reference.spec.audio else "[input]"


def _describe_change(own: ImageSpec, other: ImageSpec) -> str:
    return f"With {' and '.join(changed_lines(own, other))} under [input],"


def _refusal(check: Check, text: str) -> InputError:
    return InputError(f"{text} {how_to_accept(check)}")
