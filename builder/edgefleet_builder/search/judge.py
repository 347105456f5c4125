"""Compares artifacts with the source model: by forecast on calibration data, at last by score."""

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
MAX_HELD_BYTES = 300 * 2**20

Pair = tuple[Observation, Observation]
View = Callable[[Tensors, Geometry | None], Observation]


class Judge:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.metric = job.metric

    def compare(self, built: Built, samples: int = MAX_SEARCH_SAMPLES) -> Iterator[Pair]:
        """On calibration data. Raises ModelError if the artifact does not load or run."""
        pipeline, _ = (built.twin or built).open(self._job)
        for given, expected in self._held[:samples]:
            outputs = pipeline.outputs(pipeline.input.adopt(given.tensors, tokens=given.tokens))
            yield expected, self.metric.trace(outputs, given.geometry)

    def score(self, built: Built) -> tuple[Score, RecordedAnswers]:
        """On evaluation data, from the files, exactly as a device would be given them."""
        expected, recorder = self._expected(self._spool), Recorder(self._job)
        pipeline, _ = (built.twin or built).open(self._job)
        samples = self._job.progress.track(self._job.evaluation.samples, "scoring")

        def observe(index: int, sample: Sample) -> Observation:
            outputs = pipeline.outputs(given := prepare(pipeline, sample))
            if recorder.wants(index) and pipeline.task.has_classes:
                recorder.add(index, pipeline.task.decode(outputs, given.geometry), given.geometry)
            return self.metric.observe(outputs, given.geometry)

        seen = starmap(observe, enumerate(samples))
        return self.metric.score(zip(expected, seen, strict=True)), recorder.answers

    @cached_property
    def reference(self) -> Score:
        return self.metric.score((seen, seen) for seen in self._expected(self._spool))

    @cached_property
    def _held(self) -> list[tuple[Prepared, Observation]]:
        held, size = [], 0
        for sample in self._job.search_samples[:MAX_SEARCH_SAMPLES]:
            given, trace = self._ask_source(sample, self.metric.trace)
            held.append((given, trace))
            size += trace.nbytes + sum(tensor.nbytes for tensor in given.tensors.values())
            if size > MAX_HELD_BYTES:
                break
        return held

    @cached_property
    def _spool(self) -> Path:
        """The source's observations wait on disk, so that memory does not grow with them."""
        job = self._job
        with (path := job.new_folder() / "reference").open("wb") as file:
            for sample in job.progress.track(job.evaluation.samples, "scoring the source model"):
                np.save(file, self._ask_source(sample, self.metric.observe)[1])
        return path

    def _expected(self, spool: Path) -> Iterator[Observation]:
        with spool.open("rb") as file:
            for _ in self._job.evaluation.samples:
                yield np.load(file)

    def _ask_source(self, sample: Sample, view: View) -> tuple[Prepared, Observation]:
        given = prepare(self._job.reference, sample)
        try:
            return given, view(self._job.reference.outputs(given), given.geometry)
        except ModelError as error:
            raise InputError(f"The source model fails on {sample.name}. {error}") from error
