"""Proposes smaller models in a fixed order, each as large as the wanted speed allows.

    the source -> a smaller input -> that, distilled -> fewer blocks or channels, distilled

No choice here reads the evaluation data, but for the shapes of its pictures and for whether a
finished model keeps the budget.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

import onnx

from edgefleet_builder.errors import RefusedError
from edgefleet_builder.importing.frameworks import environment
from edgefleet_builder.shrinking.candidates import Candidate, Size, smaller_sizes, why_not_smaller
from edgefleet_builder.shrinking.examples import Examples
from edgefleet_builder.shrinking.scenes import unseen_samples
from edgefleet_builder.shrinking.speed import Speeds
from edgefleet_builder.shrinking.structure import find_blocks
from edgefleet_builder.shrinking.training import Training
from edgefleet_common.errors import InputError, ModelError
from edgefleet_common.units import parse_seconds

FEWEST_SAMPLES = 16
LEAST_SECONDS = 10  # For one model. PyTorch takes some of them to start.
FOR_TRAINING, FOR_EXAMPLES = 0.85, 0.3  # Of the time that is left, and of one model's share.
MARGIN = 1.05  # Of speed. No training should be lost to the noise of a timing.


class Plan:
    def __init__(
        self,
        source: Candidate,
        speeds: Speeds,
        keeps_budget: Callable[[Candidate], bool],
        only_size: Size | None,
        last_size: Size | None,
    ) -> None:
        """`last_size` is that of the previous release, which its callers would like to keep."""
        self._source, self._job, self._speeds = source, source.job, speeds
        self._keeps_budget, self._only_size, self._last_size = keeps_budget, only_size, last_size
        self._wanted = self._job.spec.budget.min_speedup or 1
        self._deadline = time.monotonic() + parse_seconds(self._job.spec.shrink.time_limit)
        self._at = cache(source.at)
        self.notes: list[str] = []
        self.shortfall = 1.0  # By how much float layers have slowed an artifact.

    def candidates(self) -> Iterator[Candidate]:
        """Yields those that keep the budget in float and may be fast enough."""
        if problem := why_not_smaller(self._job):
            self.notes.append(problem)
            yield from filter(self._is_promising, [self._source])
            return
        sizes = self._sizes()
        last = [it for it in sizes if it == self._last_size]
        yield from filter(self._is_promising, self._each_at(last))
        for candidate in self._each_at(sizes):
            if self._is_promising(candidate):
                yield candidate
            elif self._is_fast(candidate):
                break  # A smaller one would lose more.
            if not self._has_time(0):
                return
        try:
            yield from filter(self._is_promising, self._students(sizes))
        except RefusedError as error:
            self.notes.append(str(error))

    def _is_promising(self, candidate: Candidate) -> bool:
        needed = self._wanted * self.shortfall
        return self._keeps_budget(candidate) and self._speeds.at_best(candidate) >= needed

    def _is_fast(self, candidate: Candidate) -> bool:
        return self._speeds.at_best(candidate) >= self._wanted * self.shortfall * MARGIN

    def _has_time(self, seconds: float) -> bool:
        if has_time := time.monotonic() + seconds < self._deadline:
            return has_time
        limit = self._job.spec.shrink.time_limit
        self.notes.append(f"The time limit of {limit} ended the search. See [shrink] time_limit.")
        return False

    def _sizes(self) -> list[Size]:
        try:
            if self._only_size:
                return [self._at(self._only_size).size]
            sizes = smaller_sizes(self._source)
            if sizes and not any(self._each_at(sizes)):
                self._at(sizes[0])  # For its reason.
        except RefusedError as error:
            if self._only_size:
                size = list(self._only_size)
                raise InputError(f"The model cannot take the size {size}. {error}") from error
            self.notes.append(f"Its input cannot be made smaller. {error}")
            sizes = []
        return [self._source.size, *sizes]

    def _each_at(self, sizes: Iterable[Size]) -> Iterator[Candidate]:
        for size in sizes:
            with suppress(RefusedError):  # Such as maps that no longer add up at an odd size.
                yield self._at(size)

    def _students(self, sizes: Sequence[Size]) -> Iterator[Candidate]:
        """Divides the time among the ways to reach the speed. The gentlest comes first."""
        if not self._has_time(LEAST_SECONDS):
            return
        examples = self._examples()
        small = next((it for it in self._each_at(sizes) if self._is_fast(it)), None)
        larger = list(self._each_at(sizes[: sizes.index(small.size)] if small else sizes))
        has_blocks = bool(find_blocks(self._source.model))
        ways = [self._channels, *[self._blocks] * has_blocks] if larger else []
        if small and small is not self._source and examples.can_teach(small.job):
            training = Training(small, examples, FOR_EXAMPLES * self._share(len(ways) + 1))
            share = (1 - FOR_EXAMPLES) * self._share(len(ways) + 1)
            trained = self._distilled(small, training, examples, share)
            training.close()
            yield trained
        if not ways or not self._has_time(LEAST_SECONDS):
            return
        whole = larger[len(larger) * 2 // 3]  # The input gives most of the gain.
        training = Training(whole, examples, FOR_EXAMPLES * self._share(len(ways)))
        while ways and self._has_time(LEAST_SECONDS):
            try:
                yield (cut := self._first_fast(ways.pop()(whole, training, examples)))
                yield self._distilled(cut, training, examples, self._share(len(ways) + 1))
            except (RefusedError, ModelError) as error:
                self.notes.append(str(error))

    def _share(self, models_left: int) -> float:
        return max(0, FOR_TRAINING * (self._deadline - time.monotonic()) / models_left)

    def _examples(self) -> Examples:
        job = self._job
        if not job.calibration or job.evaluation is job.calibration:
            raise RefusedError(
                "Nothing was trained, as that needs both calibration and evaluation under [data]."
            )
        samples, given = unseen_samples(job, job.calibration), len(job.calibration.samples)
        if len(samples) < FEWEST_SAMPLES:
            raise RefusedError(
                f"Nothing was trained: only {len(samples)} of the {given} calibration samples are "
                f"unlike all evaluation samples, and it takes {FEWEST_SAMPLES}. Evaluate on "
                "pictures from another time."
            )
        if len(samples) < given:
            self.notes.append(
                f"Training used {len(samples)} of the {given} calibration samples. It leaves out "
                "all that look like an evaluation sample."
            )
        job.progress.say("installing PyTorch, if this is its first use")
        start = time.monotonic()
        environment("pytorch")
        self._deadline += time.monotonic() - start
        return Examples(job, samples)

    def _blocks(self, whole: Candidate, _: Training, examples: Examples) -> Iterator[Candidate]:
        return whole.with_fewer_blocks(examples.samples)

    def _channels(self, whole: Candidate, training: Training, _: Examples) -> Iterator[Candidate]:
        for ratio, path in training.pruned().items():
            yield whole.changed(onnx.load(path), f"{ratio:.0%} of channels removed")

    def _first_fast(self, series: Iterable[Candidate]) -> Candidate:
        for candidate in series:
            if self._is_fast(candidate):
                return candidate
        speedup = self._speeds.at_best(candidate)
        raise RefusedError(f"With {candidate.name}, it is only {speedup:g} times as fast.")

    def _distilled(
        self, candidate: Candidate, training: Training, examples: Examples, seconds: float
    ) -> Candidate:
        done = training.train(candidate, max(seconds, LEAST_SECONDS))
        said = f"{done.seen} examples, {'GPU' if done.device == 'cuda' else 'CPU'}"
        student = candidate.changed(done.model, "distilled")
        return replace(student, trained_on=len(examples.samples), training=said)
