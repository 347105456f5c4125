"""Times rivals in turn, so that a noisy machine treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def interleaved_medians(
    methods: Mapping[str, Callable[[], object]], rounds: int
) -> dict[str, float]:
    """The median of each method, in milliseconds."""
    return {
        name: statistics.median(seen) for name, seen in interleaved_times(methods, rounds).items()
    }


def interleaved_times(
    methods: Mapping[str, Callable[[], object]], rounds: int
) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(rounds + 1):
        for name, method in methods.items():
            start = time.perf_counter()
            method()
            times[name].append((time.perf_counter() - start) * 1000)
    return {name: seen[1:] for name, seen in times.items()}
