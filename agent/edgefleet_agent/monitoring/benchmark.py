"""Measures an installed model on this hardware, through the worker that serves it."""

import itertools
import statistics
import time

from edgefleet_agent.core import Core
from edgefleet_agent.serving.wire import Answer, File
from edgefleet_ota.telemetry import Benchmark

WARM_UP_RUNS = 3
FEWEST_RUNS, MOST_RUNS = 10, 200
SECONDS = 3


def measure(core: Core, name: str) -> Benchmark:
    """On its known answers. Live requests take their turns in between, and nothing is tallied."""
    station = core.station(name)
    running = station.await_worker()
    artifact = core.slots.artifact(name, running.installed)
    cases = artifact.manifest.known_answers.cases
    samples = itertools.cycle([(artifact.release / case.file).read_bytes() for case in cases])
    answers: list[Answer] = []
    deadline = time.monotonic() + SECONDS
    while len(answers) < WARM_UP_RUNS + (MOST_RUNS if time.monotonic() < deadline else FEWEST_RUNS):
        core.check_running()
        answers.append(station.ask_aside(running, File(), next(samples))[0])
        time.sleep(0.001)  # Or this thread would win the worker every time.
    timed = answers[WARM_UP_RUNS:]
    times, execution = [it.model_ms for it in timed], running.worker.loaded.execution
    return Benchmark(
        model=name,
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


def measure_all(core: Core) -> list[Benchmark]:
    """The results also go to the server."""
    models = core.journal.state.models
    results = [measure(core, name) for name, model in models.items() if model.current]
    for result in results:
        core.spool.add(result)
    core.wake_link.set()
    return results
