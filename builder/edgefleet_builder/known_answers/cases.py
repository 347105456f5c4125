"""Chooses the inputs of the known answers.

A good input has a clear answer that is unlike the others. Noise does not change that answer, and
faults do.

The inputs come from a fixed series and are rated coarsely, so a retrained model mostly gets the
same files, and devices need not fetch them again. A short search makes others only if the model
responds to too few of the series.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import msgspec
import numpy as np
from numpy.random import RandomState
from PIL import Image

from edgefleet_builder.data.readings import table_of
from edgefleet_builder.data.samples import Sample
from edgefleet_builder.job import Job, is_prepared, prepare
from edgefleet_builder.known_answers.arrays import LEAST_SAMPLES, Distribution, measure_distribution
from edgefleet_builder.known_answers.faults import faulty_inputs, noisy_input
from edgefleet_builder.known_answers.pictures import smallest_file
from edgefleet_builder.known_answers.rows import draw_rows
from edgefleet_builder.known_answers.synthetic import (
    InputGenerator,
    Seeds,
    input_generator,
    mutate,
    seeds_for,
)
from edgefleet_common.errors import InputError, ModelError
from edgefleet_ota.known_answers import sketch
from edgefleet_targets.inputs import Prepared
from edgefleet_targets.inputs.arrays import encode_arrays, to_inputs
from edgefleet_targets.inputs.sound import PreparedSound
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.preprocess.files import decode_picture
from edgefleet_targets.sound.decoding import Sound, encode_wav
from edgefleet_targets.tasks import MAX_KEPT_VALUES, Prediction, Predictions, kept_values
from edgefleet_targets.tensors import Tensors

CANDIDATES = {True: 128, False: 48}  # Synthetic and real. Models are sure of fewer synthetic ones.
SEARCH_STEPS, MAX_FAILED_SEARCHES = 48, 2
MAX_MEASURED_BYTES = 32 * 2**20
CLEAR, SURE, CERTAIN = 0.5, 0.7, 0.9  # Scores.
MOVED, STEADY = 0.35, 0.1  # Distances.
ALIKE = 0.6  # Above a half, so that a toss-up between two classes is no third answer.
NOISE_LEVELS = 2
MAX_BOXES = 20  # More would bloat the manifest, so crowded pictures come last.


@dataclass(frozen=True)
class Case:
    """One input of the known answers, with the source model's answer."""

    content: bytes
    suffix: str
    expected: tuple[Prediction, ...]
    outputs: dict[str, tuple[float, ...]]  # A sketch of each.
    synthetic: bool
    spare: bool  # It may replace a case that an artifact reproduces badly.


def sends_samples(job: Job) -> bool:
    """Whether the known answers are the user's own samples."""
    if job.spec.known_answers.synthetic or not job.has_data:
        return False
    return not (job.reference.spec.image and is_prepared(job.search_samples[0].read()))


def choose_cases(job: Job) -> list[Case]:
    model, count = _Model(job.reference), job.spec.known_answers.count
    generate = None if sends_samples(job) else _generator(job)
    size = max(CANDIDATES[generate is not None], 3 * count)
    samples = [] if generate else job.search_samples[:size]
    found = (
        model.try_input(generate(seeds_for(n)), seeds_for(n))
        if generate
        else model.try_input(sample_file(job, samples[n]))
        for n in job.progress.track(
            range(size if generate else len(samples)), "choosing known answers"
        )
    )
    left = list({it.content: it for it in found if it}.values())
    if not left:
        raise InputError(
            "The model fails on every input that was tried as a known answer. Give typical inputs "
            "under [data]. With synthetic = false under [known_answers], those go to devices."
        )
    chosen: list[_Candidate] = []
    searches = MAX_FAILED_SEARCHES if job.reference.task.has_classes else 0
    while left and len(chosen) < 2 * count:
        if (
            generate
            and searches
            and len(chosen) < count
            and not any(it.is_good_enough(chosen) for it in left)
        ):
            left.append(_search(model, generate, left, chosen))
            searches -= not left[-1].is_good_enough(chosen)
        nearly_best = max(it.quick_rating(chosen) for it in left) - 1
        promising = [it for it in left if it.quick_rating(chosen) >= nearly_best]
        chosen.append(max(promising, key=lambda it: it.rating(chosen)))
        left = [it for it in left if it.content != chosen[-1].content]
    return [it.case(spare=place >= count) for place, it in enumerate(chosen)]


def sample_file(job: Job, sample: Sample) -> bytes:
    """Encodes a sample as a request would carry it. A picture is shrunk to the model's size."""
    given, spec = sample.read(), job.reference.spec
    geometry = (prepared := prepare(job.reference, sample)).geometry
    if isinstance(prepared, PreparedSound) and spec.audio:
        return encode_wav(Sound(prepared.loudest, spec.audio.sample_rate))
    if (spec.text or spec.rows) and isinstance(given, bytes):
        return given
    if geometry is None:
        return encode_arrays(to_inputs(given, spec.sample_inputs))
    pixels = decode_picture(given) if isinstance(given, bytes) else np.asarray(given)
    picture = Image.fromarray(pixels.squeeze(2) if pixels.shape[2:] == (1,) else pixels)
    width, height = (min(axis.source, axis.resized) for axis in (geometry.x, geometry.y))
    picture = picture.convert("L" if picture.mode == "L" else "RGB")
    return smallest_file(picture.resize((width, height), Image.Resampling.LANCZOS))


def shorten_answer(answer: Predictions) -> tuple[Prediction, ...]:
    """Returns the answer with only those values of a tensor that are compared, rounded."""
    return tuple(
        it
        if it.values is None or (it.shape is None and len(it.values) <= MAX_KEPT_VALUES)
        else msgspec.structs.replace(it, values=tuple(float(f"{n:.5g}") for n in kept_values(it)))
        for it in answer
    )


def sketches(outputs: Tensors) -> dict[str, tuple[float, ...]]:
    return {name: tuple(float(f"{n:.5g}") for n in sketch(it)) for name, it in outputs.items()}


class _Model:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.distance = pipeline, pipeline.task.distance
        output = msgspec.structs.replace(pipeline.spec.output, score_threshold=0, max_detections=1)
        self._task_without_threshold = type(pipeline.task)(output, pipeline.task.labels)

    def try_input(self, content: bytes, seeds: Seeds = ()) -> "_Candidate | None":
        """Runs the model on an input. Returns None if the model cannot take it."""
        try:
            prepared = self.pipeline.prepare(content)
            outputs = self.pipeline.outputs(prepared)
            answer = shorten_answer(self.pipeline.task.decode(outputs, prepared.geometry))
        except (InputError, ModelError):
            return None
        # A score under the threshold still shows a search which way to go.
        best = answer or self._task_without_threshold.decode(outputs, prepared.geometry)
        score = (
            (best[0].score if best else 0.0) if self._task_without_threshold.has_classes else 1.0
        )
        return _Candidate(self, content, seeds, answer, sketches(outputs), score)

    def distance_from(self, answer: Predictions, given: Prepared) -> float:
        with contextlib.suppress(ModelError):
            return self.distance(answer, self.pipeline.answer(given))
        return 1.0


class _Candidate:
    def __init__(
        self,
        model: _Model,
        content: bytes,
        seeds: Seeds,
        answer: tuple[Prediction, ...],
        outputs: dict[str, tuple[float, ...]],
        score: float,
    ) -> None:
        self.content, self.seeds, self.score = content, seeds, score
        self._model, self._answer, self._outputs = model, answer, outputs
        self._distances: dict[bytes, float] = {}
        most = max(MAX_BOXES, model.pipeline.spec.output.top_k)
        self._has_usable_answer = model.distance(answer, []) > 0.99 and len(answer) <= most

    def distances(self, chosen: Sequence["_Candidate"]) -> list[float]:
        for other in chosen:
            if other.content not in self._distances:
                self._distances[other.content] = self._model.distance(other._answer, self._answer)
        return [self._distances[other.content] for other in chosen]

    def is_good_enough(self, chosen: Sequence["_Candidate"]) -> bool:
        """Whether the answer is clear enough to be the next case.

        The second case must also differ from the first, or a constant output would pass.
        """
        differs = len(chosen) != 1 or self.distances(chosen)[0] > ALIKE
        return self._has_usable_answer and differs and self.score >= CLEAR

    def quick_rating(self, chosen: Sequence["_Candidate"]) -> int:
        """Returns the part of `rating` that needs no further run of the model."""
        repeats = sum(distance <= ALIKE for distance in self.distances(chosen))
        clarity = sum(self.score >= level for level in (CLEAR, SURE, CERTAIN))
        return 100 * self._has_usable_answer + clarity - 2 * repeats

    def rating(self, chosen: Sequence["_Candidate"]) -> int:
        return self.quick_rating(chosen) + self._fault_rating

    def case(self, *, spare: bool) -> Case:
        spec = self._model.pipeline.spec
        picture = "png" if self.content.startswith(b"\x89PNG") else "jpg"
        suffix = (
            "json"
            if spec.text or spec.rows
            else picture
            if spec.image
            else "wav"
            if spec.audio
            else "npz"
        )
        return Case(self.content, suffix, self._answer, self._outputs, bool(self.seeds), spare)

    @cached_property
    def _fault_rating(self) -> int:
        """Points for an answer that noise leaves alone, and for each fault that changes it."""
        model, answer = self._model, self._answer
        noisy = noisy_input(model.pipeline, self.content, levels=NOISE_LEVELS)
        faulty = faulty_inputs(model.pipeline, self.content).values()
        steady = model.distance_from(answer, noisy) <= STEADY
        return 2 * steady + sum(model.distance_from(answer, it) > MOVED for it in faulty)


def _search(
    model: _Model,
    generate: InputGenerator,
    left: Sequence[_Candidate],
    chosen: Sequence[_Candidate],
) -> _Candidate:
    """Changes one part of the best candidate at a time, and keeps each change that helps."""

    def response(it: _Candidate) -> float:
        return min(it.score, SURE) * (1 + 4 * min(it.distances(chosen), default=0))

    best, random = max(left, key=response), RandomState(len(chosen))
    for _ in range(SEARCH_STEPS):
        seeds = mutate(best.seeds, random)
        if (other := model.try_input(generate(seeds), seeds)) and response(other) > response(best):
            best = other
        if best.is_good_enough(chosen) and best.score >= SURE:
            break
    return best


def _generator(job: Job) -> InputGenerator:
    spec = job.reference.spec
    if spec.rows and job.has_data:
        tables = np.array([table_of(it, spec.rows) for it in job.search_samples])
        return partial(draw_rows, spec.rows, spec.inputs, tables)
    return input_generator(spec, job.tokenizer, _distributions(job))


def _distributions(job: Job) -> dict[str, Distribution]:
    spec = job.reference.spec
    if spec.image or spec.text or spec.audio or not job.has_data:
        return {}
    samples, size = [], 0
    for sample in job.search_samples:
        samples.append(to_inputs(sample.read(), spec.sample_inputs))
        size += sum(value.nbytes for value in samples[-1].values())
        if size > MAX_MEASURED_BYTES and len(samples) >= LEAST_SAMPLES:
            break
    return {
        it.name: measure_distribution(it, [row[it.name] for row in samples]) for it in spec.inputs
    }
