"""Notices what users commonly get wrong in a spec or its data."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import msgspec

from builder.job import Job, prepare
from builder.metrics import Observation
from device_targets.errors import InputError, ModelError
from device_targets.preprocess import ImageSpec

LEAST_CALIBRATION_SAMPLES = 32
LEAST_SAMPLES_IN_BUDGET = 4
TRIED_SAMPLES = 48
PLAIN = {"mean": (0.0,), "std": (1.0,)}
SCALINGS: tuple[dict[str, Any], ...] = (
    {},
    {"range": (0.0, 1.0), **PLAIN},
    {"range": (0.0, 255.0), **PLAIN},
    {"range": (-1.0, 1.0), **PLAIN},
    {"range": (0.0, 1.0)},
    {"range": (0.0, 255.0)},
    {"range": (0.0, 1.0), "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
)


def has_too_few_samples(job: Job) -> bool:
    return 0 < len(job.evaluation.samples) * job.metric.budget / 100 < LEAST_SAMPLES_IN_BUDGET


def data_warnings(job: Job, *, quantising: bool) -> Iterator[str]:
    if job.calibration is None and job.spec.data.evaluation is None:
        yield "The spec names no data, so nothing shows that the model answers rightly."
    if not quantising:
        return
    count, budget = len(job.evaluation.samples), job.metric.budget
    if has_too_few_samples(job):
        yield (
            f"{count} evaluation samples are too few to resolve a {budget:.3g}-point budget. "
            f"Use at least {round(100 * LEAST_SAMPLES_IN_BUDGET / budget)}."
        )
    if job.calibration is None:
        return
    if job.evaluation is job.calibration:
        yield "The scores are on the calibration data, which flatters them. Set [data] evaluation."
    elif shared := len(set(job.calibration.digests) & set(job.evaluation.digests)):
        yield (
            f"Calibration and evaluation overlap: {shared} of {count} evaluation samples are in "
            "both, so the scores flatter the artifacts. Evaluate on other samples."
        )
    if len(job.calibration.samples) < LEAST_CALIBRATION_SAMPLES:
        yield f"{len(job.calibration.samples)} calibration samples are few. Use 100 or more."


def source_warnings(job: Job, score: float) -> Iterator[str]:
    """Raises InputError if the source scores near chance and a change to the spec mends that."""
    if not job.metric.labelled:
        return
    chance = 0.0 if job.truths.classes is None else 100 / len(set(job.truths.classes))
    usual = 30 if job.truths.classes is None else 100  # A good mAP is far below 100.
    standing = (score - chance) / max(usual - chance, 1)
    if standing > 0.7 or chance == 100:
        return
    said = f"The source model's {job.metric.name} is {score:.1f}"
    near_chance = standing < 0.1
    fix = _best_fix(job, least_gain=(usual - chance) / 6)
    if near_chance and fix:
        raise InputError(f"{said}, which is near chance. {fix}")
    if near_chance:
        yield f"{said}, which is near chance. Check the labels, and [input] against its training."
    elif fix:
        yield f"{said}. {fix}"


def _best_fix(job: Job, least_gain: float) -> str | None:
    count = len(job.evaluation.samples)
    picks = range(0, count, max(1, count // TRIED_SAMPLES))
    scores: dict[tuple[str, ...], float] = {}
    own = job.reference.spec.image
    images: Sequence[ImageSpec | None] = usual_settings(own) if own else [None]
    for image in job.progress.track(images, "trying other settings"):
        with contextlib.suppress(ModelError):  # Pixels far out of range may overflow.
            seen = _observe(job, image, picks)
            for offset in (0, 1, -1):
                metric = replace(job, truths=job.truths.part(picks, offset)).metric
                scores[_changes(job, image, offset)] = metric.score(
                    zip(seen, seen, strict=True)
                ).score
    # A further change must earn its place: on so few samples, small gains are luck.
    best = max(scores, key=lambda changes: scores[changes] - len(changes) * least_gain / 10)
    if scores[best] - scores[()] < least_gain:
        return None
    return (
        f"With {' and '.join(best)}, it scores {scores[best]:.0f} on {len(picks)} of the samples, "
        f"against {scores[()]:.0f} now. Correct the spec."
    )


def usual_settings(image: ImageSpec) -> list[ImageSpec]:
    """`image` with each colour order and each usual scaling. It is among them itself."""
    colours = ("gray",) if image.color == "gray" else ("rgb", "bgr")
    found = [
        msgspec.structs.replace(image, color=colour, **scaling)
        for scaling, colour in product(SCALINGS, colours)
        if len(scaling.get("mean", ())) <= image.channels
    ]
    return list(dict.fromkeys(found))


def _observe(job: Job, image: ImageSpec | None, picks: Sequence[int]) -> list[Observation]:
    spec = msgspec.structs.replace(job.reference.spec, image=image)
    pipeline, metric = job.pipeline(spec, job.source.runtime), job.metric
    inputs = (prepare(pipeline, job.evaluation.samples[index]) for index in picks)
    return [metric.observe(pipeline.outputs(given), given.geometry) for given in inputs]


def _changes(job: Job, image: ImageSpec | None, offset: int) -> tuple[str, ...]:
    changes = []
    for key in ("color", "range", "mean", "std") if image else ():
        if (value := getattr(image, key)) != getattr(job.reference.spec.image, key):
            text = f'"{value}"' if key == "color" else f"[{', '.join(f'{v:g}' for v in value)}]"
            changes.append(f"{key} = {text}")
    if offset:
        changes.append(f"label_offset = {job.spec.data.label_offset + offset} under [data]")
    return tuple(changes)
