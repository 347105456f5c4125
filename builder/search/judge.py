"""Compares artifacts with the source model: by forecast on calibration data, and at last by score."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from builder.backends import Built
from builder.job import Job, prepare
from builder.metrics import Observation, Score
from device_targets.errors import InputError, ModelError
from device_targets.pipeline import Pipeline, Prepared

MAX_SEARCH_SAMPLES = 128
MAX_HELD_BYTES = 200 * 2**20

Pair = tuple[Observation, Observation]


class Judge:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.metric = job.metric

    def compare(self, built: Built, samples: int = MAX_SEARCH_SAMPLES) -> list[Pair]:
        """On calibration data. Raises ModelError if the artifact does not load or run."""
        pipeline, _ = (built.twin or built).open(self._job)
        return [
            (expected, self._observe(pipeline, pipeline.adopt(given.tensors, given.geometry)))
            for given, expected in self._held[:samples]
        ]

    def score(self, built: Built) -> Score:
        """On evaluation data, from the files, exactly as a device would be given them."""
        pipeline, _ = (built.twin or built).open(self._job)
        got = self._observe_evaluation(pipeline, "scoring")
        return self.metric.score(zip(self._expected(), got, strict=True))

    @cached_property
    def reference(self) -> Score:
        return self.metric.score((seen, seen) for seen in self._expected())

    @cached_property
    def _held(self) -> list[tuple[Prepared, Observation]]:
        held, size = [], 0
        for sample in self._job.search_samples[:MAX_SEARCH_SAMPLES]:
            given = prepare(self._job.reference, sample)
            held.append((given, self._observe_source(given, sample.name)))
            size += sum(tensor.nbytes for tensor in given.tensors.values())
            if size > MAX_HELD_BYTES:
                break
        return held

    @cached_property
    def _spool(self) -> Path:
        """The source's observations wait on disk, so that memory does not grow with them."""
        job = self._job
        with (path := job.new_folder() / "reference").open("wb") as file:
            for sample in job.progress.track(job.evaluation.samples, "scoring the source model"):
                np.save(file, self._observe_source(prepare(job.reference, sample), sample.name))
        return path

    def _expected(self) -> Iterator[Observation]:
        with self._spool.open("rb") as file:
            for _ in self._job.evaluation.samples:
                yield np.load(file)

    def _observe_evaluation(self, pipeline: Pipeline, activity: str) -> Iterator[Observation]:
        for sample in self._job.progress.track(self._job.evaluation.samples, activity):
            yield self._observe(pipeline, prepare(pipeline, sample))

    def _observe_source(self, given: Prepared, name: str) -> Observation:
        try:
            return self._observe(self._job.reference, given)
        except ModelError as error:
            raise InputError(f"The source model fails on {name}. {error}") from error

    def _observe(self, pipeline: Pipeline, given: Prepared) -> Observation:
        return self.metric.observe(pipeline.outputs(given), given.geometry)
