"""Long changes as many short transactions, so that other writers get their turn in between."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from fleet_server.fleet import Fleet, Work

T = TypeVar("T")

AIM_SECONDS = 0.1
FIRST_SIZE = 10


def in_batches(
    fleet: Fleet, items: Sequence[T], step: Callable[[Work, Sequence[T]], int], most: int = 100
) -> int:
    """The sum of what `step` returns. Each batch is sized by how long the last one took."""
    at, size, total = 0, min(FIRST_SIZE, most), 0
    while at < len(items):
        with fleet.write() as work:
            began = time.monotonic()
            total += step(work, items[at : at + size])
        took = max(time.monotonic() - began, 1e-6)
        at, size = at + size, max(1, min(most, 2 * size, int(size * AIM_SECONDS / took)))
        if at < len(items):
            time.sleep(took / 2)  # Devices and pages need the processor too.
    return total
