"""Runs an artifact and the source model on the same data, to compare their outputs.

Calibration data serves to forecast a recipe's drop. Evaluation data gives the final score.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import starmap
from pathlib import Path

import numpy as np

from edgefleet_builder.backends import Built
from edgefleet_builder.comparison.recorder import Recorder
from edgefleet_builder.data.samples import Sample
from edgefleet_builder.job import Job, prepare
from edgefleet_builder.metrics import Observation, Score
from edgefleet_common.errors import InputError, ModelError
from edgefleet_ota.comparison.recorded import RecordedAnswers
from edgefleet_targets.inputs import Prepared
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tensors import Tensors

MAX_SEARCH_SAMPLES = 128
MAX_SEARCH_BYTES = 300 * 2**20

Pair = tuple[Observation, Observation]
View = Callable[[Tensors, Geometry | None], Observation]


class Evaluator:
    """Compares artifacts with the source model, whose outputs it computes only once."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.metric = job.metric

    def compare(self, built: Built, samples: int = MAX_SEARCH_SAMPLES) -> Iterator[Pair]:
        """Yields the source's and the artifact's trace for each calibration sample.

        Raises ModelError if the artifact does not load or run.
        """
        pipeline, _ = (built.twin or built).open(self._job)
        for given, expected in self._search_inputs[:samples]:
            outputs = pipeline.outputs(pipeline.input.adopt(given.tensors, tokens=given.tokens))
            yield expected, self.metric.trace(outputs, given.geometry)

    def score(self, built: Built) -> tuple[Score, RecordedAnswers]:
        """Scores an artifact on the evaluation data, read from its files as a device would."""
        expected, recorder = self._expected(self._reference_file), Recorder(self._job)
        pipeline, _ = (built.twin or built).open(self._job)
        samples = self._job.progress.track(self._job.evaluation.samples, "scoring")

        def observe(index: int, sample: Sample) -> Observation:
            outputs = pipeline.outputs(given := prepare(pipeline, sample))
            if recorder.wants(index) and pipeline.task.is_recorded:
                recorder.add(index, pipeline.task.decode(outputs, given.geometry), given.geometry)
            return self.metric.observe(outputs, given.geometry)

        self._job.task.check_artifact(self._job, pipeline)
        seen = starmap(observe, enumerate(samples))
        return self.metric.score(zip(expected, seen, strict=True)), recorder.answers

    @cached_property
    def reference(self) -> Score:
        return self.metric.score((seen, seen) for seen in self._expected(self._reference_file))

    @cached_property
    def _search_inputs(self) -> list[tuple[Prepared, Observation]]:
        inputs, size = [], 0
        for sample in self._job.search_samples[:MAX_SEARCH_SAMPLES]:
            given, trace = self._run_source(sample, self.metric.trace, whole=False)
            inputs.append((given, trace))
            size += trace.nbytes + sum(tensor.nbytes for tensor in given.tensors.values())
            if size > MAX_SEARCH_BYTES:
                break
        return inputs

    @cached_property
    def _reference_file(self) -> Path:
        """A file of the source's observations, so that memory does not grow with the data."""
        job = self._job.original or self._job
        # Copies of a job share their results, and may have another pipeline or other data.
        key = ("reference", job.reference, job.evaluation.digest, self.metric.name)
        return job.shared(key, lambda: Evaluator(job)._write_reference())

    def _write_reference(self) -> Path:
        job = self._job
        with (path := job.new_folder() / "reference").open("wb") as file:
            for sample in job.progress.track(job.evaluation.samples, "scoring the source model"):
                np.save(file, self._run_source(sample, self.metric.observe)[1])
        return path

    def _expected(self, path: Path) -> Iterator[Observation]:
        with path.open("rb") as file:
            for _ in self._job.evaluation.samples:
                yield np.load(file)

    def _run_source(
        self, sample: Sample, view: View, *, whole: bool = True
    ) -> tuple[Prepared, Observation]:
        given = prepare(self._job.reference, sample)
        given = given if whole else given.one_window()
        try:
            return given, view(self._job.reference.outputs(given), given.geometry)
        except ModelError as error:
            raise InputError(f"The source model fails on {sample.name}. {error}") from error
