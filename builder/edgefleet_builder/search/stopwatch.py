"""Times a target's artifacts against its float model, where that kind of processor is at hand."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property

from edgefleet_builder.backends import Backend, Built, Recipe
from edgefleet_builder.errors import RefusedError
from edgefleet_builder.job import Job, prepare
from edgefleet_common.errors import ModelError
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.probe import missing_hardware

LEAST_SECONDS = 0.002  # A faster model's time is lost in that of its request, and in noise.
FEWEST_ROUNDS, MOST_ROUNDS, SECONDS = 3, 20, 4


class Stopwatch:
    """Takes the least CPU time of alternate runs on one thread, which other work hardly moves."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def speedup(self, built: Built) -> float | None:
        """How many times as fast as float it is. None if time cannot or need not decide."""
        if self._float is None:
            return None
        plain, own = least_times([self._float, self._runner(built)])
        return round(plain / own, 2)

    @cached_property
    def _float(self) -> Callable[[], float] | None:
        backend, target = self._backend, self._backend.target
        has_choice = "fp32" in backend.precisions and len(backend.precisions) > 1
        if target.processor != "cpu" or missing_hardware(target) or not has_choice:
            return None
        try:
            run = self._runner(backend.make(Recipe("fp32"), backend.job.new_folder()))
            is_slow = min(run() for _ in range(FEWEST_ROUNDS)) >= LEAST_SECONDS
        except (RefusedError, ModelError):
            return None
        return run if is_slow else None

    def _runner(self, built: Built) -> Callable[[], float]:
        job = self._backend.job
        return timed_run(job, built.open(job, threads=1)[0])


def least_times(runs: Sequence[Callable[[], float]]) -> list[float]:
    deadline = time.monotonic() + SECONDS
    rounds: list[list[float]] = []
    while len(rounds) < FEWEST_ROUNDS or (
        len(rounds) < MOST_ROUNDS and time.monotonic() < deadline
    ):
        rounds.append([run() for run in runs])
    return [float(min(times)) for times in zip(*rounds, strict=True)]


def timed_run(job: Job, pipeline: Pipeline) -> Callable[[], float]:
    tensors = prepare(pipeline, job.search_samples[0]).one_window().tensors

    def run() -> float:
        start = time.process_time()
        pipeline.runtime.infer(tensors)
        return time.process_time() - start

    return run
