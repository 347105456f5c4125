"""Measures an installed model on this hardware, through the worker that serves it."""

import itertools
import statistics
import time
from functools import partial

from msgspec.structs import replace

from edgefleet_agent.serving.dispatcher import Dispatcher, Dispatchers
from edgefleet_agent.serving.wire import Answer, File
from edgefleet_agent.state.events import Events
from edgefleet_agent.state.journal import Journal
from edgefleet_agent.state.slots import Slots
from edgefleet_agent.threads import Check, StopFlag
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.telemetry import Benchmark

WARM_UP_RUNS = 3
FEWEST_RUNS, MOST_RUNS = 10, 200
SECONDS = 3


class Benchmarks:
    def __init__(
        self,
        journal: Journal,
        dispatchers: Dispatchers,
        slots: Slots,
        events: Events,
        stopping: StopFlag,
    ) -> None:
        self._journal, self._dispatchers, self._slots = journal, dispatchers, slots
        self._events, self._stopping = events, stopping

    def run_if_asked(self) -> None:
        """Measure every model once, if the server has asked since the last time."""
        state = self._journal.state
        if state.benchmark_asked != state.benchmark_done:
            try:
                self.measure_all()
            except EdgefleetError as error:
                self._stopping.check()
                self._events.report("benchmark_failed", f"The benchmark failed. {error}")
            done = partial(replace, benchmark_done=state.benchmark_asked)
            self._journal.change(done, even_if_unsaved=True)

    def measure_all(self) -> list[Benchmark]:
        """Measure every installed model. The results also go to the server."""
        results = [
            measure(self._dispatchers.get(name), self._slots, self._stopping.check)
            for name, model in self._dispatchers.records.items()
            if model.current
        ]
        for result in results:
            self._events.send(result)
        return results


def measure(dispatcher: Dispatcher, slots: Slots, check: Check) -> Benchmark:
    """Times a model on its known inputs. Live requests go in between, and none is counted."""
    running = dispatcher.await_worker()
    artifact = slots.artifact(dispatcher.name, running.installed)
    cases = artifact.manifest.served_answers.cases
    samples = itertools.cycle([(artifact.release / case.file).read_bytes() for case in cases])
    answers: list[Answer] = []
    deadline = time.monotonic() + SECONDS
    while len(answers) < WARM_UP_RUNS + (MOST_RUNS if time.monotonic() < deadline else FEWEST_RUNS):
        check()
        answers.append(dispatcher.ask_uncounted(running, File(), next(samples))[0])
        time.sleep(0.001)  # Or this thread would win the worker every time.
    timed = answers[WARM_UP_RUNS:]
    times, execution = [it.model_ms for it in timed], running.worker.loaded.execution
    return Benchmark(
        model=dispatcher.name,
        version=running.installed.version,
        target=running.installed.target,
        runtime=execution.runtime,
        processor=execution.processor,
        stand_in=execution.stand_in,
        runs=len(timed),
        p50_ms=round(statistics.median(times), 3),
        p95_ms=round(statistics.quantiles(times, n=20, method="inclusive")[-1], 3),
        per_second=round(1000 / statistics.fmean(it.prepare_ms + it.model_ms for it in timed), 1),
        memory_bytes=running.worker.memory_bytes(),
    )
