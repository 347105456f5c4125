"""Long changes as many short transactions, so that other writers get their turn in between."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from edgefleet_server.fleet import Fleet, Work

T = TypeVar("T")

AIM_SECONDS = 0.2
# A transaction costs as much as dozens of items, so on a busy host smaller ones would never end.
LEAST_SIZE = 25


def in_batches(
    fleet: Fleet, items: Sequence[T], step: Callable[[Work, Sequence[T]], int], most: int = 250
) -> int:
    """The sum of what `step` returns. Each batch is sized by how long the last one took."""
    at, size, total = 0, min(LEAST_SIZE, most), 0
    while at < len(items):
        with fleet.write() as work:
            began = time.monotonic()
            total += step(work, items[at : at + size])
        took = max(time.monotonic() - began, 1e-6)
        at, size = at + size, min(most, 2 * size, max(LEAST_SIZE, int(size * AIM_SECONDS / took)))
        if at < len(items):
            time.sleep(took / 2)  # Devices and pages need the processor too.
    return total
