"""Times a release's artifacts and thread counts beside the one that serves, when the server asks.

One contender is loaded at a time, and only after it has given its known answers. It runs while the
model has no request, so a caller waits for one run at most. An update calls the timing off, and so
does a failed request, whose second try may need the memory.
"""

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
from msgspec.structs import replace

from edgefleet_agent.decisions import timing
from edgefleet_agent.decisions.lifecycle import ModelState
from edgefleet_agent.decisions.timing import Pair, Runs
from edgefleet_agent.serving.wire import File
from edgefleet_agent.serving.worker import ModelInstance, WorkerGoneError
from edgefleet_agent.state.events import Events
from edgefleet_agent.threads import Check, InterruptedWorkError
from edgefleet_agent.update.controller import ModelController
from edgefleet_agent.update.fetcher import Fetcher
from edgefleet_agent.update.prover import Prover, UnfitError
from edgefleet_common.errors import InputError, ModelError
from edgefleet_ota.assignment import TimingRequest
from edgefleet_ota.errors import RejectedError, TamperedError
from edgefleet_ota.messages import Installed, Problem
from edgefleet_ota.timing import MARGIN_MS, Figure, Timing

WARM_UP_PAIRS = 2
FLOWING_SECONDS = 5  # A model that had a request this lately has callers,
REST = 9  # and they keep this many times as much of its time as the timing takes.
GAP_SECONDS = 0.5  # It waits this long for a gap between requests, and then takes a turn.
LONGEST_TURN_SECONDS = 0.25  # A slower run keeps no caller waiting, and shares the processor.
HUNG_SECONDS = 0.9  # Of a turn. Any longer, and the worker that serves would count as late.

_FAILURES = (RejectedError, TamperedError, InputError, ModelError)


class _DisturbedError(InterruptedWorkError):
    """Serving had trouble during a timing, which may be its cause."""


class Timer:
    """A device has one, as two timings at once would spoil each other."""

    def __init__(self, prover: Prover, events: Events) -> None:
        self._prover, self._events = prover, events
        self._working = threading.Lock()

    def run(self, model: ModelController, fetcher: Callable[[Check], Fetcher], stop: Check) -> None:
        """Answers the model's request for a timing. Raises TransferError or OSError to wait."""
        begun, serving, settings = model.state, model.dispatcher.active, self._prover.settings
        was_metered = settings.now.metered

        def check() -> None:
            stop()
            is_same = (model.state.timing, settings.now.metered) == (begun.timing, was_metered)
            if not is_same or self._is_updating():
                raise InterruptedWorkError("Updates and new orders go before a timing.")
            if model.dispatcher.active is not serving or self._has_failed_request():
                raise _DisturbedError("Serving goes before a timing.")

        is_ready = serving and serving.installed == begun.current and not serving.worker.death()
        must_wait = self._is_updating() or self._has_failed_request()
        if not (serving and is_ready) or serving.awaits or must_wait:
            return
        if self._working.acquire(blocking=False):
            try:
                race = _Race(model, serving, self._prover, fetcher(check), check)
                self._answer(model, begun, race)
            finally:
                self._working.release()

    def _is_updating(self) -> bool:
        return any(it.is_updating for it in self._prover.dispatchers.records.values())

    def _has_failed_request(self) -> bool:
        now = time.monotonic()
        return any(now < it.standby_needed_until for it in self._prover.dispatchers.all.values())

    def _answer(self, model: ModelController, begun: ModelState, race: "_Race") -> None:
        asked = begun.timing
        assert asked
        found: list[Figure] = []
        if begun.timing_interruptions >= timing.MOST_INTERRUPTIONS:
            race.problems[race.target] = "The device went down, or its serving failed, in each try."
        else:
            with _counted_if_cut_short(model):
                found = race.run(timing.contenders(begun))
        self._events.send(_report(model.name, asked, found, race))
        model.change(lambda it: timing.ended(it, asked.number, found), even_if_unsaved=True)


class _Race:
    def __init__(
        self,
        model: ModelController,
        serving: ModelInstance,
        prover: Prover,
        fetcher: Fetcher,
        check: Check,
    ) -> None:
        self._model, self._dispatcher, self._serving = model, model.dispatcher, serving
        self._prover, self._fetcher, self._check = prover, fetcher, check
        self._inputs: Iterator[bytes] = iter(())
        self._seconds: dict[ModelInstance, float] = {}  # Of each worker's last run.
        self.target = serving.installed.target
        self.problems: dict[str, str] = {}
        self.busy = 0.0

    def run(self, contenders: list[Installed]) -> list[Figure]:
        try:
            artifact = self._prover.slots.artifact(self._model.name, self._serving.installed)
            cases = artifact.manifest.served_answers.cases
            self._inputs = itertools.cycle(
                [(artifact.release / it.file).read_bytes() for it in cases]
            )
            own = self._pairs(self._serving)
        except (*_FAILURES, FileNotFoundError) as error:
            self.problems[self.target] = str(error)
            return []
        if timing.figures(own, [])[0].ms <= MARGIN_MS:  # Nothing can be faster by the margin.
            return timing.figures(own, [])
        fetched = [it for it in contenders if self._fetch(it)]
        before = _cpu_seconds()
        others = [runs for it in fetched for runs in self._time(it)]
        passed, used, ours = (b - a for a, b in zip(before, _cpu_seconds(), strict=True))
        self.busy = min(max((used - ours) / passed, 0), 1) if others and passed > 0 else 0
        return timing.figures(own, others)

    def _fetch(self, installed: Installed) -> bool:
        if installed == self._serving.installed:
            return True
        if self._prover.settings.now.metered:
            self.problems[installed.target] = "Its link is metered."
            return False
        try:
            self._fetcher.fetch(installed)
        except (RejectedError, TamperedError, OSError) as error:
            self.problems[installed.target] = str(error)
            return False
        return True

    def _time(self, installed: Installed) -> Iterator[Runs]:
        """Times one artifact on each count of threads, until it fails."""
        prover, serving = self._prover, self._serving
        setting = prover.settings.now.threads
        try:
            target = prover.slots.artifact(self._model.name, installed).manifest.target
            counts = timing.thread_counts(len(os.sched_getaffinity(0)), setting)
            for threads in counts if target.processor == "cpu" else [setting]:
                if (installed, threads) != (serving.installed, serving.threads):
                    with self._loaded(installed, threads) as contender:
                        runs = self._pairs(contender)
                    yield runs
        except _FAILURES as error:
            self.problems[installed.target] = str(error)

    @contextmanager
    def _loaded(self, installed: Installed, threads: int) -> Iterator[ModelInstance]:
        prover, name = self._prover, self._model.name
        artifact = prover.slots.artifact(name, installed)
        kind = artifact.manifest.target.exclusive_accelerator
        if kind and not prover.accelerators.is_free_for(name, kind):
            raise UnfitError(Problem("accelerator_taken", f"{kind} holds one model at a time."))
        limits = replace(self._model.state.limits, latency_ms=None)
        with self._sharing():
            contender = prover.prove_candidate(artifact, installed, limits, self._check, threads)
        self._dispatcher.candidate = contender
        try:
            if reason := contender.fallback_reason:
                raise UnfitError(Problem("fallback", reason))
            yield contender
        finally:
            contender.worker.stop()
            self._dispatcher.candidate = None

    def _pairs(self, contender: ModelInstance) -> Runs:
        """Both answer each input, and each goes first in turn."""
        pairs: list[Pair] = []
        while not timing.has_enough(pairs[WARM_UP_PAIRS:]):
            data, step = next(self._inputs), 1 if len(pairs) % 2 else -1
            times = [self._one_run(it, data) for it in (self._serving, contender)[::step]]
            pairs.append(Pair(*times[::step]))
        target, memory = contender.installed.target, contender.worker.memory_bytes()
        threads = 0 if self._prover.settings.now.threads else contender.threads
        return Runs(target, threads, memory, pairs[WARM_UP_PAIRS:])

    def _one_run(self, running: ModelInstance, data: bytes) -> float:
        dispatcher, serving = self._dispatcher, self._serving
        self._await_gap()
        start, last = time.monotonic(), self._seconds.get(running)
        try:
            if running is serving:
                answer, _ = dispatcher.ask_uncounted(serving, File(), data)
            elif last is not None and last < LONGEST_TURN_SECONDS:
                with self._turn():
                    answer, _ = running.worker.ask(File(), data, HUNG_SECONDS)
            else:
                with self._sharing():
                    answer, _ = running.worker.ask(File(), data, dispatcher.limits.request_seconds)
        except WorkerGoneError as error:
            self._check()
            raise ModelError("A worker died or was late meanwhile.") from error
        self._seconds[running] = time.monotonic() - start
        if self._has_callers():
            self._wait(REST * self._seconds[running], 0.05, lambda: not self._has_callers())
        return max(answer.prepare_ms + answer.model_ms * answer.samples, 0.001)

    def _await_gap(self) -> None:
        """Waits for a request to end, as a camera's next one is then furthest off."""
        dispatcher = self._dispatcher
        last = dispatcher.used_at if self._has_callers() else None
        self._wait(
            GAP_SECONDS,
            0.002,
            lambda: dispatcher.used_at != last and not dispatcher.is_busy(self._serving),
        )

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Keeps the worker that serves idle, so that neither slows the other."""
        self._dispatcher.take(self._serving)
        try:
            yield
        finally:
            self._dispatcher.give_back(self._serving, answered=False, cancelled=False)

    @contextmanager
    def _sharing(self) -> Iterator[None]:
        """What slows the models that serve must not count against their trials and gates."""
        dispatchers = self._prover.dispatchers.all.values()
        for it in dispatchers:
            it.slowed_until = math.inf
        try:
            yield
        finally:
            for it in dispatchers:
                it.slowed_until = time.monotonic()

    def _has_callers(self) -> bool:
        asked = max(it.recent.asked_at for it in self._prover.dispatchers.all.values())
        return time.monotonic() < asked + FLOWING_SECONDS

    def _wait(self, seconds: float, step: float, is_over: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        self._check()
        while not is_over() and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(step, left))
            self._check()


@contextmanager
def _counted_if_cut_short(model: ModelController) -> Iterator[None]:
    def add(count: int) -> Callable[[ModelState], ModelState]:
        return lambda it: replace(it, timing_interruptions=max(it.timing_interruptions + count, 0))

    model.change(add(1))
    is_counted = False
    try:
        yield
    except _DisturbedError:
        is_counted = True
        raise
    finally:
        if not is_counted:
            model.change(add(-1), even_if_unsaved=True)


def _report(model: str, asked: TimingRequest, found: list[Figure], race: _Race) -> Timing:
    return Timing(
        model=model,
        version=asked.version,
        number=asked.number,
        figures=tuple(found),
        problems={target: why[:200] for target, why in race.problems.items()},
        busy=round(race.busy, 2),
    )


def _cpu_seconds() -> tuple[float, float, float]:
    """Of the agent's cores: all their time, what was used, and what the agent's processes used."""
    cores, own = psutil.cpu_times(percpu=True), sum(os.times()[:4])
    allowed = [cores[it] for it in os.sched_getaffinity(0) if it < len(cores)]
    passed = sum(sum(it[:8]) for it in allowed)  # The rest are counted twice.
    for child in psutil.Process().children(recursive=True):
        try:
            own += sum(child.cpu_times()[:2])
        except psutil.Error:
            continue
    return passed, passed - sum(it.idle + it.iowait for it in allowed), own
