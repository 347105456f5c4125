"""Chooses the inputs: small, steady under noise, unlike each other, and sensitive to colour.

Merits are judged coarsely and ties go by the samples' hashes, so a retrained model mostly gets the
same files, and devices need not fetch them again.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from builder.data.samples import Sample
from builder.job import Job, is_prepared, prepare
from builder.known_answers.synthetic import synthetic_dataset
from device_targets.arrays import encode_arrays
from device_targets.pipeline import Pipeline, Prepared
from device_targets.preprocess import Geometry
from device_targets.preprocess.files import decode_picture
from device_targets.tasks import Prediction, kept_values

CANDIDATES = 48
SYNTHETIC_CANDIDATES = 128  # Models see something in few of them.
JPEG_QUALITY = 75
NOISE = 0.02  # Of an input's deviation: about what rounding it to 8 bits adds.
STEADY = 0.1
MAX_BOXES = 20  # More would bloat the manifest, so crowded pictures come last.


@dataclass(frozen=True)
class Case:
    content: bytes
    suffix: str
    expected: tuple[Prediction, ...]
    usable: tuple[bool, ...]  # Plain virtues, the most important first.
    colour_shift: float  # How far swapped channels move the answer.


def choose_cases(job: Job) -> list[Case]:
    settings = job.spec.known_answers
    samples: Sequence[Sample] = job.search_samples[:CANDIDATES]
    if settings.synthetic or (job.reference.spec.image and is_prepared(samples[0].read())):
        samples = synthetic_dataset(job.reference.spec, SYNTHETIC_CANDIDATES, job.tokenizer).samples
    left = [_case(job.reference, s) for s in job.progress.track(samples, "choosing known answers")]
    chosen: list[Case] = []

    def merit(case: Case) -> tuple[object, ...]:
        distance = job.reference.task.distance
        novelty = min((distance(other.expected, case.expected) for other in chosen), default=1.0)
        # Colour matters in every second case. The others are then free to be the steadiest.
        colour = round(4 * min(case.colour_shift, 0.75)) if len(chosen) % 2 == 0 else 0
        return case.usable[0], round(4 * min(novelty, 0.5)), colour + 2 * sum(case.usable[1:])

    while left and len(chosen) < settings.count:
        chosen.append(max(left, key=merit))
        left = [case for case in left if case.content != chosen[-1].content]
    return chosen


def answer_with_swapped_channels(pipeline: Pipeline, content: bytes) -> list[Prediction] | None:
    """None where the model takes no colours."""
    image = pipeline.spec.image
    if image is None or image.color == "gray":
        return None
    return pipeline.predict(decode_picture(content), pixel_format="bgr")


def _case(pipeline: Pipeline, sample: Sample) -> Case:
    original = prepare(pipeline, sample)
    if pipeline.spec.text and isinstance(given := sample.read(), bytes):
        content, suffix = given, "json"
    elif original.geometry is None:
        rows = slice(1 if pipeline.spec.batch > 1 else None)
        content, suffix = (
            encode_arrays({n: v[rows] if v.ndim else v for n, v in original.tensors.items()}),
            "npz",
        )
    else:
        given = sample.read()
        pixels = decode_picture(given) if isinstance(given, bytes) else np.asarray(given)
        content, suffix = _small_picture(pixels, original.geometry)
    prepared = pipeline.prepare(content)
    answer = pipeline.answer(prepared)
    swapped = answer_with_swapped_channels(pipeline, content)
    distance = pipeline.task.distance
    says_something = distance(answer, []) > 0.99 and len(answer) <= max(
        MAX_BOXES, pipeline.spec.output.top_k
    )
    steady = distance(answer, pipeline.answer(_with_noise(prepared))) <= STEADY
    confident = bool(answer) and answer[0].score >= 0.5
    shift = 0.0 if swapped is None else distance(answer, swapped)
    expected = tuple(map(_compact, answer))
    return Case(content, suffix, expected, (says_something, steady, confident), shift)


def _small_picture(pixels: NDArray[np.uint8], geometry: Geometry) -> tuple[bytes, str]:
    """No larger than the model sees it. Only pixels are written, so no metadata leaves."""
    picture = Image.fromarray(pixels.squeeze(2) if pixels.shape[2:] == (1,) else pixels)
    size = tuple(min(axis.source, axis.resized) for axis in (geometry.x, geometry.y))
    picture = picture.convert("L" if picture.mode == "L" else "RGB")
    picture = picture.resize((size[0], size[1]), Image.Resampling.LANCZOS)
    jpeg, png = io.BytesIO(), io.BytesIO()
    picture.save(jpeg, "JPEG", quality=JPEG_QUALITY, optimize=True)
    picture.save(png, "PNG")
    return min((png.getvalue(), "png"), (jpeg.getvalue(), "jpg"), key=lambda file: len(file[0]))


def _with_noise(prepared: Prepared) -> Prepared:
    random = np.random.RandomState(0)
    tensors = dict(prepared.tensors)
    for name, value in tensors.items():
        if value.dtype.kind == "f":
            noise = NOISE * value.std() * random.standard_normal(value.shape)
            tensors[name] = (value + noise).astype(value.dtype)
    return replace(prepared, tensors=tensors)


def _compact(prediction: Prediction) -> Prediction:
    if prediction.values is None:
        return prediction
    values = tuple(float(f"{value:.5g}") for value in kept_values(prediction))
    return msgspec.structs.replace(prediction, values=values)
