"""Pauses long jobs, downloads and the intake of messages, while orders go to online devices.

A server's threads share one interpreter. Beside a report, or the downloads of the first devices to
be told, each statement of a sweep would wait for its turn at it, and take ten times as long.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

LONG_SECONDS = 1  # A job that began longer ago than this is a long one.
MAX_PAUSE_SECONDS = 20  # Far less than a device may be silent for at the default heartbeat.


class Priority:
    def __init__(self) -> None:
        self._free, self._until = threading.Event(), 0.0
        self._claimant: int | None = None
        self._free.set()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes long jobs wait while the block runs. One thread uses it."""
        self._claimant, self._until = threading.get_ident(), time.monotonic() + MAX_PAUSE_SECONDS
        self._free.clear()
        try:
            yield
        finally:
            self._free.set()

    def give_way(self, began: float = -math.inf) -> None:
        """Waits, if the caller's job is a long one. It must hold no lock that a writer needs."""
        if self._free.is_set() or threading.get_ident() == self._claimant:
            return
        if (now := time.monotonic()) - began > LONG_SECONDS:
            self._free.wait(self._until - now)
