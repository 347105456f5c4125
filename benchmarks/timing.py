"""Times rivals in turn, so that a noisy machine treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

Methods = Mapping[str, Callable[[], object]]


def interleaved_medians(
    methods: Methods, rounds: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """The median of each method, in milliseconds."""
    times = interleaved_times(methods, rounds, clock)
    return {name: statistics.median(seen) for name, seen in times.items()}


def interleaved_times(
    methods: Methods, rounds: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(rounds + 1):
        for name, method in methods.items():
            start = clock()
            method()
            times[name].append((clock() - start) * 1000)
    return {name: seen[1:] for name, seen in times.items()}
