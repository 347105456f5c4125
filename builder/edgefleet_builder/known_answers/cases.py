"""Chooses the inputs: those with a clear answer, unlike each other, steady, and moved by faults.

They come from a fixed series and their merits are judged coarsely, so a retrained model mostly
gets the same files, and devices need not fetch them again. Only where the model responds to too
few of the series does a short search make others.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np
from numpy.random import RandomState
from PIL import Image

from edgefleet_builder.data.samples import Sample
from edgefleet_builder.job import Job, is_prepared, prepare
from edgefleet_builder.known_answers.arrays import LEAST_SAMPLES, Spread, measure_spread
from edgefleet_builder.known_answers.faults import disturbed, misfed
from edgefleet_builder.known_answers.pictures import smallest_file
from edgefleet_builder.known_answers.synthetic import Draw, Seeds, drawing, seeds_of, varied
from edgefleet_common.errors import InputError, ModelError
from edgefleet_ota.known_answers import sketch
from edgefleet_targets.inputs import Prepared
from edgefleet_targets.inputs.arrays import encode_arrays, to_inputs
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.preprocess.files import decode_picture
from edgefleet_targets.tasks import Prediction, Predictions, kept_values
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
    content: bytes
    suffix: str
    expected: tuple[Prediction, ...]
    outputs: dict[str, tuple[float, ...]]  # A sketch of each.
    synthetic: bool
    spare: bool  # It stands in for one that an artifact reproduces badly.


def sends_samples(job: Job) -> bool:
    """Whether the known answers are the user's own samples."""
    if job.spec.known_answers.synthetic or not job.has_data:
        return False
    return not (job.reference.spec.image and is_prepared(job.search_samples[0].read()))


def choose_cases(job: Job) -> list[Case]:
    model, count = _Model(job.reference), job.spec.known_answers.count
    draw = None if sends_samples(job) else drawing(job.reference.spec, job.tokenizer, _spreads(job))
    size = max(CANDIDATES[draw is not None], 3 * count)
    samples = [] if draw else job.search_samples[:size]
    found = (
        model.ask(draw(seeds_of(n)), seeds_of(n))
        if draw
        else model.ask(sample_file(job, samples[n]))
        for n in job.progress.track(range(size if draw else len(samples)), "choosing known answers")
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
            draw
            and searches
            and len(chosen) < count
            and not any(it.suffices(chosen) for it in left)
        ):
            left.append(_search(model, draw, left, chosen))
            searches -= not left[-1].suffices(chosen)
        nearly_best = max(it.promise(chosen) for it in left) - 1
        promising = [it for it in left if it.promise(chosen) >= nearly_best]
        chosen.append(max(promising, key=lambda it: it.merit(chosen)))
        left = [it for it in left if it.content != chosen[-1].content]
    return [it.case(spare=place >= count) for place, it in enumerate(chosen)]


def sample_file(job: Job, sample: Sample) -> bytes:
    """As a request would carry it. A picture is no larger than the model sees it."""
    given, spec = sample.read(), job.reference.spec
    geometry = prepare(job.reference, sample).geometry
    if spec.text and isinstance(given, bytes):
        return given
    if geometry is None:
        return encode_arrays(to_inputs(given, spec.sample_inputs))
    pixels = decode_picture(given) if isinstance(given, bytes) else np.asarray(given)
    picture = Image.fromarray(pixels.squeeze(2) if pixels.shape[2:] == (1,) else pixels)
    width, height = (min(axis.source, axis.resized) for axis in (geometry.x, geometry.y))
    picture = picture.convert("L" if picture.mode == "L" else "RGB")
    return smallest_file(picture.resize((width, height), Image.Resampling.LANCZOS))


def stored(answer: Predictions) -> tuple[Prediction, ...]:
    """With no more of a tensor than is compared."""
    return tuple(
        it
        if it.values is None
        else msgspec.structs.replace(it, values=tuple(float(f"{n:.5g}") for n in kept_values(it)))
        for it in answer
    )


def sketches(outputs: Tensors) -> dict[str, tuple[float, ...]]:
    return {name: tuple(float(f"{n:.5g}") for n in sketch(it)) for name, it in outputs.items()}


class _Model:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.distance = pipeline, pipeline.task.distance
        output = msgspec.structs.replace(pipeline.spec.output, score_threshold=0, max_detections=1)
        self._eager = type(pipeline.task)(output, pipeline.task.labels)

    def ask(self, content: bytes, seeds: Seeds = ()) -> "_Candidate | None":
        """None for an input that the model cannot take."""
        try:
            prepared = self.pipeline.prepare(content)
            outputs = self.pipeline.outputs(prepared)
            answer = stored(self.pipeline.task.decode(outputs, prepared.geometry))
        except (InputError, ModelError):
            return None
        # A score under the threshold still shows a search which way to go.
        best = answer or self._eager.decode(outputs, prepared.geometry)
        score = (best[0].score if best else 0.0) if self._eager.has_classes else 1.0
        return _Candidate(self, content, seeds, answer, sketches(outputs), score)

    def shift(self, answer: Predictions, given: Prepared) -> float:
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
        self._says_something = model.distance(answer, []) > 0.99 and len(answer) <= most

    def distances(self, chosen: Sequence["_Candidate"]) -> list[float]:
        for other in chosen:
            if other.content not in self._distances:
                self._distances[other.content] = self._model.distance(other._answer, self._answer)
        return [self._distances[other.content] for other in chosen]

    def suffices(self, chosen: Sequence["_Candidate"]) -> bool:
        """The second case must differ from the first, or a constant output would pass."""
        differs = len(chosen) != 1 or self.distances(chosen)[0] > ALIKE
        return self._says_something and differs and self.score >= CLEAR

    def promise(self, chosen: Sequence["_Candidate"]) -> int:
        """The part of its merit that takes no further run of the model."""
        repeats = sum(distance <= ALIKE for distance in self.distances(chosen))
        clarity = sum(self.score >= level for level in (CLEAR, SURE, CERTAIN))
        return 100 * self._says_something + clarity - 2 * repeats

    def merit(self, chosen: Sequence["_Candidate"]) -> int:
        return self.promise(chosen) + self._sharpness

    def case(self, *, spare: bool) -> Case:
        spec = self._model.pipeline.spec
        picture = "png" if self.content.startswith(b"\x89PNG") else "jpg"
        suffix = "json" if spec.text else picture if spec.image else "npz"
        return Case(self.content, suffix, self._answer, self._outputs, bool(self.seeds), spare)

    @cached_property
    def _sharpness(self) -> int:
        """Noise should leave the answer alone, and each fault should move it."""
        model, answer = self._model, self._answer
        noisy = disturbed(model.pipeline, self.content, levels=NOISE_LEVELS)
        faulty = misfed(model.pipeline, self.content).values()
        steady = model.shift(answer, noisy) <= STEADY
        return 2 * steady + sum(model.shift(answer, it) > MOVED for it in faulty)


def _search(
    model: _Model, draw: Draw, left: Sequence[_Candidate], chosen: Sequence[_Candidate]
) -> _Candidate:
    """Changes one part of the best candidate at a time, and keeps each change that helps."""

    def response(it: _Candidate) -> float:
        return min(it.score, SURE) * (1 + 4 * min(it.distances(chosen), default=0))

    best, random = max(left, key=response), RandomState(len(chosen))
    for _ in range(SEARCH_STEPS):
        seeds = varied(best.seeds, random)
        if (other := model.ask(draw(seeds), seeds)) and response(other) > response(best):
            best = other
        if best.suffices(chosen) and best.score >= SURE:
            break
    return best


def _spreads(job: Job) -> dict[str, Spread]:
    spec = job.reference.spec
    if spec.image or spec.text or not job.has_data:
        return {}
    samples, size = [], 0
    for sample in job.search_samples:
        samples.append(to_inputs(sample.read(), spec.sample_inputs))
        size += sum(value.nbytes for value in samples[-1].values())
        if size > MAX_MEASURED_BYTES and len(samples) >= LEAST_SAMPLES:
            break
    return {it.name: measure_spread(it, [row[it.name] for row in samples]) for it in spec.inputs}
