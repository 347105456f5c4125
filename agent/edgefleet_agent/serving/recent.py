"""A model's latest inputs, and the true labels posted for its answers. Both stay in memory.

A new release is tried on them, so that a device can compare it at once and with no network.
"""

import threading
import time
import zlib
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from edgefleet_agent.serving.wire import Payload, Request

MAX_INPUTS = 32
MAX_BYTES = 6 * 2**20  # One may take an eighth. A camera's frames are larger, but keep coming.
RECORDING_BYTES = 32 * 2**20
MAX_TRUTHS = 1000


class Input(NamedTuple):
    id: str  # Of its prediction.
    request: Request
    data: Payload


class Recent:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inputs: deque[Input] = deque()
        self._bytes, self._room, self._largest = 0, MAX_BYTES, MAX_BYTES // 8
        self._truths: OrderedDict[str, str] = OrderedDict()
        self.asked_at = -float("inf")

    def add(self, given: Input) -> None:
        self.asked_at = time.monotonic()
        if len(given.data) <= self._largest:
            with self._lock:
                self._inputs.append(given)
                self._bytes += len(given.data)
                self._trim()

    def has(self, count: int) -> bool:
        """That many inputs, or as many as it can hold."""
        with self._lock:
            is_full = bool(self._inputs) and self._bytes + len(self._inputs[-1].data) > self._room
            return is_full or len(self._inputs) >= min(count, MAX_INPUTS)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Meanwhile it has more room, and keeps large inputs too."""
        self._room = self._largest = RECORDING_BYTES
        try:
            yield
        finally:
            with self._lock:
                self._room, self._largest = MAX_BYTES, MAX_BYTES // 8
                self._trim()

    def _trim(self) -> None:
        while len(self._inputs) > MAX_INPUTS or self._bytes > self._room:
            self._bytes -= len(self._inputs.popleft().data)

    def inputs(self) -> list[Input]:
        """Without repeats."""
        with self._lock:
            inputs = list(self._inputs)
        return list({zlib.crc32(it.data): it for it in inputs}.values())

    def add_truth(self, prediction: str, label: str) -> None:
        with self._lock:
            self._truths.setdefault(prediction, label)
            if len(self._truths) > MAX_TRUTHS:
                self._truths.popitem(last=False)

    def truths(self) -> dict[str, str]:
        with self._lock:
            return dict(self._truths)
