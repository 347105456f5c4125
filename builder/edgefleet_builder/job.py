"""A build job: the spec with its model and data, read and checked once for all targets."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from edgefleet_builder.data.field import used
from edgefleet_builder.data.samples import Dataset, Sample
from edgefleet_builder.data.truths import Truths
from edgefleet_builder.errors import RefusedError
from edgefleet_builder.graph.rewrites import widened
from edgefleet_builder.metrics import Metric
from edgefleet_builder.progress import Progress
from edgefleet_builder.source import Source
from edgefleet_builder.spec import Spec
from edgefleet_builder.tasks import BuildTask, build_task
from edgefleet_common.errors import InputError
from edgefleet_ota.manifest import DataUsed
from edgefleet_targets.inputs import Prepared
from edgefleet_targets.inputs.arrays import Arrays, to_inputs
from edgefleet_targets.inputs.text import pad
from edgefleet_targets.pipeline import Pipeline, PipelineSpec
from edgefleet_targets.preprocess.geometry import place
from edgefleet_targets.runtimes import Runtime
from edgefleet_targets.tensors import Tensors

T = TypeVar("T")

MAX_CALIBRATION_SAMPLES = 256
CALIBRATED_WINDOWS = 4  # Of a long sample, beside its loudest.


@dataclass(frozen=True)
class Job:
    spec: Spec
    source: Source
    reference: Pipeline  # The pipeline of the source model.
    labels: list[str]
    tokenizer: Path | None
    calibration: Dataset | None
    evaluation: Dataset
    truths: Truths
    scratch: Path
    progress: Progress
    # Set if `source` is a smaller model made from the user's. Scores are against the user's.
    original: "Job | None" = None
    _shared: dict[Hashable, Any] = field(default_factory=dict)
    _folders: Iterator[int] = field(default_factory=count)

    @property
    def task(self) -> BuildTask:
        return build_task(self.spec.task)

    @property
    def metric(self) -> Metric:
        return self.task.metric(self.reference.spec.output, self.spec.budget, self.truths)

    @property
    def labels_file(self) -> bytes:
        return "".join(f"{label}\n" for label in self.labels).encode()

    @property
    def tokenizer_file(self) -> bytes:
        return self.tokenizer.read_bytes() if self.tokenizer else b""

    @property
    def has_data(self) -> bool:
        """Whether the spec names any data. If not, the evaluation samples are synthetic."""
        return bool(self.calibration or self.spec.data.evaluation)

    @property
    def data_used(self) -> dict[str, DataUsed]:
        given = {
            "calibration": self.calibration,
            "evaluation": self.evaluation if self.spec.data.evaluation else None,
        }
        return {role: used(it) for role, it in given.items() if it}

    @property
    def keeps_answers(self) -> bool:
        """Whether answers to single samples may be stored. Those from the field can be erased."""
        return self.evaluation.source is None

    @property
    def search_samples(self) -> list[Sample]:
        """The samples for calibrating and for choosing recipes.

        They are evaluation samples only where no target is quantised to INT8.
        """
        return (self.calibration or self.evaluation).shuffled()[:MAX_CALIBRATION_SAMPLES]

    def pipeline(self, spec: PipelineSpec, runtime: Runtime) -> Pipeline:
        return Pipeline(spec, self.labels, runtime, self.tokenizer)

    def with_options(self, **options: Any) -> "Job":
        """The job with further settings for its task."""
        spec = self.reference.spec
        output = msgspec.structs.replace(spec.output, options=spec.output.options | options)
        spec = msgspec.structs.replace(spec, output=output)
        return replace(self, reference=self.pipeline(spec, self.source.runtime))

    def static_inputs(self, sample: Sample) -> Tensors:
        """Prepares a sample for the source model with its shapes fixed and its FP16 widened."""
        inputs, spec = widened(prepare(self.reference, sample).tensors), self.reference.spec
        return pad(inputs, spec.text, spec.text.max_length) if spec.text else inputs

    def calibration_inputs(self, activity: str, pipeline: Pipeline) -> Iterator[Tensors]:
        for sample in self.progress.track(self.search_samples, activity):
            yield (given := prepare(pipeline, sample)).tensors
            step = len(given.windows) // CALIBRATED_WINDOWS + 1
            yield from (tensors() for tensors in given.windows[::step])

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Calls `make` once for each key, so that targets share its result or its refusal."""
        if key not in self._shared:
            try:
                self._shared[key] = make()
            except RefusedError as error:
                self._shared[key] = error
        if isinstance(self._shared[key], RefusedError):
            raise self._shared[key]
        result: T = self._shared[key]
        return result

    def new_folder(self) -> Path:
        folder = self.scratch / str(next(self._folders))
        folder.mkdir()
        return folder


def is_prepared(content: Arrays) -> bool:
    """Whether a sample for a model of pictures is already the model's input tensor."""
    return isinstance(content, np.ndarray) and content.dtype != np.uint8


def prepare(pipeline: Pipeline, sample: Sample) -> Prepared:
    content = sample.read()
    image = pipeline.spec.image
    try:
        if image and is_prepared(content):
            return pipeline.input.adopt(
                to_inputs(content, pipeline.spec.sample_inputs), place(image, *image.size)
            )
        return pipeline.prepare(content)
    except InputError as error:
        raise InputError(f"{sample.name}: {error}") from error
