"""Everything that a spec leads to, read and checked once for all targets."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from builder.data import read_dataset
from builder.data.labels import names_in, read_labels
from builder.data.samples import Dataset, Sample
from builder.data.truths import Truths, class_count, own_labels, read_truths
from builder.errors import RefusedError
from builder.known_answers.synthetic import synthetic_dataset
from builder.metrics import Metric
from builder.metrics.boxes import Boxes
from builder.metrics.classes import TopClass
from builder.metrics.tensors import Cosine
from builder.progress import Progress
from builder.source import Source, open_source
from builder.spec import Spec, locate, read_spec
from builder.spec.interface import image_layout, picture_pipeline, tensor_pipeline
from device_targets.arrays import Arrays, to_inputs
from device_targets.errors import InputError, ModelError
from device_targets.pipeline import Pipeline, PipelineSpec, Prepared
from device_targets.preprocess.geometry import place
from device_targets.tensors import Tensors

T = TypeVar("T")

MAX_CALIBRATION_SAMPLES = 256
PROBED_SAMPLES = 3
SAMPLES_WITHOUT_DATA = 32


@dataclass(frozen=True)
class Job:
    spec: Spec
    source: Source
    reference: Pipeline  # The source model's.
    labels: list[str]
    calibration: Dataset | None
    evaluation: Dataset
    truths: Truths
    scratch: Path
    progress: Progress
    _shared: dict[Hashable, Any] = field(default_factory=dict)
    _folders: Iterator[int] = field(default_factory=count)

    @property
    def metric(self) -> Metric:
        output, budget = self.reference.spec.output, self.spec.budget
        if self.spec.task == "detection":
            return Boxes(output, budget, self.truths.boxes)
        if self.spec.task == "classification" or self.truths.classes is not None:
            return TopClass(output, budget, self.truths.classes)
        return Cosine(budget)

    @property
    def labels_file(self) -> bytes:
        return "".join(f"{label}\n" for label in self.labels).encode()

    @property
    def search_samples(self) -> list[Sample]:
        """Only a target that quantises nothing is built without calibration data."""
        return (self.calibration or self.evaluation).shuffled()[:MAX_CALIBRATION_SAMPLES]

    def calibration_inputs(self, activity: str, pipeline: Pipeline) -> Iterator[Tensors]:
        for sample in self.progress.track(self.search_samples, activity):
            yield prepare(pipeline, sample).tensors

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Does the work for the first target that needs it. A refusal is shared too."""
        if key not in self._shared:
            try:
                self._shared[key] = make()
            except RefusedError as error:
                self._shared[key] = error
        if isinstance(self._shared[key], RefusedError):
            raise self._shared[key]
        made: T = self._shared[key]
        return made

    def new_folder(self) -> Path:
        folder = self.scratch / str(next(self._folders))
        folder.mkdir()
        return folder


def is_prepared(content: Arrays) -> bool:
    """Whether a sample for a model of pictures is no picture, but already the model's input."""
    return isinstance(content, np.ndarray) and content.dtype != np.uint8


def prepare(pipeline: Pipeline, sample: Sample) -> Prepared:
    content = sample.read()
    image = pipeline.spec.image
    try:
        if image and is_prepared(content):
            return pipeline.adopt(
                to_inputs(content, pipeline.spec.inputs), place(image, *image.size)
            )
        return pipeline.prepare(content)
    except InputError as error:
        raise InputError(f"{sample.name}: {error}") from error


def open_job(path: Path, scratch: Path, progress: Progress) -> Job:
    progress.say("reading the model and the data")
    spec, folder = read_spec(path), path.parent
    source = open_source(_source_path(spec, folder))
    if spec.task != "tensor" and source.undecodable_task:
        raise InputError(
            f"{source.path.name} is a model for {source.undecodable_task}, which Edgefleet cannot "
            'decode. Export a YOLO detection model, or use task = "tensor" for its raw outputs.'
        )
    calibration = read_dataset(spec, folder, "calibration", scratch)
    evaluation = read_dataset(spec, folder, "evaluation", scratch) or calibration
    pipeline = _pipeline_spec(spec, path, source, evaluation)
    has_truths = spec.data.evaluation is not None
    evaluation = evaluation or synthetic_dataset(pipeline, SAMPLES_WITHOUT_DATA)
    pipeline, classes = _settle_outputs(spec, pipeline, source, evaluation)
    if spec.labels:
        labels = read_labels(locate(spec.labels, folder, "the labels"))
    else:
        labels = names_in(source.class_names) or own_labels(evaluation, classes)
    if spec.task != "tensor":
        _check_label_count(labels, classes, spec.labels or source.path.name)
    truths = read_truths(evaluation, spec, labels, classes) if has_truths else Truths()
    reference = Pipeline(pipeline, labels, source.runtime)
    return Job(spec, source, reference, labels, calibration, evaluation, truths, scratch, progress)


def _source_path(spec: Spec, folder: Path) -> Path:
    if spec.source.startswith(("hf://", "models:/")):
        raise InputError(f"The source {spec.source} is not a file. Download it, and give its path.")
    return locate(spec.source, folder, "the source model")


def _pipeline_spec(spec: Spec, path: Path, source: Source, data: Dataset | None) -> PipelineSpec:
    seems_visual = spec.task != "tensor" and image_layout(source.inputs[0]) is not None
    pictures = data.holds_pictures if data else seems_visual
    if pictures or spec.input is not None or spec.task == "detection":
        return picture_pipeline(spec, path, source)
    try:
        sample = to_inputs(data.samples[0].read(), source.inputs) if data else None
    except InputError as error:
        raise InputError(f"{data.path if data else path}: {error}") from error
    return tensor_pipeline(spec, path, source, sample)


def _settle_outputs(
    spec: Spec, pipeline: PipelineSpec, source: Source, data: Dataset
) -> tuple[PipelineSpec, int | None]:
    """Runs a few samples, to count the classes and to see whether scores are probabilities."""
    trial = Pipeline(pipeline, (), source.runtime)
    try:
        seen = [trial.outputs(prepare(trial, s)) for s in data.samples[:PROBED_SAMPLES]]
        classes = class_count(pipeline, seen[0])
    except ModelError as error:
        raise InputError(f"{source.path.name} does not suit the spec. {error}") from error
    if spec.output.softmax is not None:
        return pipeline, classes
    scores = np.concatenate([next(iter(outputs.values())).ravel() for outputs in seen])
    bounded = bool(((scores >= 0) & (scores <= 1.001)).all())
    output = msgspec.structs.replace(pipeline.output, softmax=not bounded)
    return msgspec.structs.replace(pipeline, output=output), classes


def _check_label_count(labels: list[str], classes: int | None, origin: str) -> None:
    if labels and classes is not None and len(labels) != classes:
        advice = "Give one name for each class, in the model's order."
        if classes == len(labels) + 1:
            advice = "If class 0 is the background, add a first line for it."
        raise InputError(
            f"{origin} has {len(labels)} labels, but the model gives {classes} classes. {advice}"
        )
