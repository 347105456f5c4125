"""Says how many times as fast as the source a model is, and whether that was measured.

Where a target's processor is not at hand, it is an estimate that gives quantising no credit.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from edgefleet_builder.backends import Backend, Recipe, open_backend
from edgefleet_builder.backends.onnx_runtime.graph import float_graph
from edgefleet_builder.errors import RefusedError
from edgefleet_builder.job import Job
from edgefleet_builder.search.stopwatch import least_times, timed_run
from edgefleet_builder.shrinking.candidates import Candidate
from edgefleet_common.errors import ModelError
from edgefleet_ota.release import Artifact
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.probe import missing_hardware
from edgefleet_targets.profiles import Target


def is_at_hand(target: Target) -> bool:
    return target.processor == "cpu" and not missing_hardware(target)


class Speeds:
    """Each figure comes from runs that alternate with the source's, on one thread."""

    def __init__(self, source: Candidate, targets: Sequence[Target]) -> None:
        self._source, self._targets = source, targets
        self._run_source = timed_run(source.job, source.as_built.open(source.job, threads=1)[0])
        self.source_seconds = least_times([self._run_source])[0]
        self.in_float: Callable[[Candidate], float] = cache(self._in_float)
        self.at_best: Callable[[Candidate], float] = cache(self._at_best)

    def of_artifact(self, candidate: Candidate, artifact: Artifact) -> float:
        if not is_at_hand(artifact.manifest.target):
            return self._estimated(candidate)
        return self._measured(candidate.job, artifact.open(on_cpu=True, threads=1, spin=False)[0])

    def _in_float(self, candidate: Candidate) -> float:
        if candidate is self._source:
            return 1.0
        return self._measured(candidate.job, candidate.as_built.open(candidate.job, threads=1)[0])

    def _at_best(self, candidate: Candidate) -> float:
        """What the slowest target would reach, if plain INT8 kept the budget."""
        return min(
            max(self._in_own_float(candidate, it), self._in_int8(candidate.job, it))
            if is_at_hand(it)
            else self._estimated(candidate)
            for it in self._targets
        )

    def _in_own_float(self, candidate: Candidate, target: Target) -> float:
        """The target's runtime may be slower than the source's."""
        if target.runtime != candidate.as_built.target.runtime and "fp32" in target.precisions:
            with contextlib.suppress(RefusedError, ModelError):
                return self._made(open_backend(candidate.job, target), Recipe("fp32"))
        return self.in_float(candidate)

    def _in_int8(self, job: Job, target: Target) -> float:
        """Times an artifact that is calibrated on two samples, as its answers do not matter."""
        if "int8" not in target.precisions or not (job.calibration and job.source.is_float):
            return 0
        few = replace(job.calibration, samples=job.calibration.samples[:2])
        job = replace(job, calibration=few, scratch=job.new_folder(), _shared={})
        with contextlib.suppress(RefusedError, ModelError):  # The search will say why.
            backend = open_backend(job, target)
            recipe = Recipe("int8", backend.methods[0], seven_bits="seven_bits" in backend.savings)
            return self._made(backend, recipe)
        return 0

    def _made(self, backend: Backend, recipe: Recipe) -> float:
        built = backend.compile(backend.make(recipe, backend.job.new_folder()))
        return self._measured(backend.job, built.open(backend.job, threads=1)[0])

    def _estimated(self, candidate: Candidate) -> float:
        """The lesser of the float model's gains in time here, and in multiply-adds."""
        if candidate is self._source:
            return 1.0
        before, after = (
            sum(op.macs for op in float_graph(it.job).ops) for it in (self._source, candidate)
        )
        return min(self.in_float(candidate), round(before / max(after, 1), 2))

    def _measured(self, job: Job, pipeline: Pipeline) -> float:
        source, own = least_times([self._run_source, timed_run(job, pipeline)])
        self.source_seconds = min(self.source_seconds, source)
        return round(source / own, 2)
