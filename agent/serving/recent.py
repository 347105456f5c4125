"""A model's latest inputs, and the true labels posted for its answers. Both stay in memory.

A new release is tried on them, so that a device can compare it at once and with no network.
"""

import threading
import time
from collections import OrderedDict, deque
from typing import NamedTuple

from agent.serving.wire import Payload, Request

MAX_INPUTS = 32
MAX_INPUT_BYTES = 128 * 1024  # A camera's frames are larger, but they keep coming.
MAX_TRUTHS = 1000


class Input(NamedTuple):
    id: str  # Of its prediction.
    request: Request
    data: Payload


class Recent:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inputs: deque[Input] = deque(maxlen=MAX_INPUTS)
        self._truths: OrderedDict[str, str] = OrderedDict()
        self.asked_at = -float("inf")

    def add(self, given: Input) -> None:
        self.asked_at = time.monotonic()
        if len(given.data) <= MAX_INPUT_BYTES:
            with self._lock:
                self._inputs.append(given)

    def inputs(self) -> list[Input]:
        """Without repeats."""
        with self._lock:
            inputs = list(self._inputs)
        return list({bytes(it.data): it for it in inputs}.values())

    def add_truth(self, prediction: str, label: str) -> None:
        with self._lock:
            self._truths.setdefault(prediction, label)
            if len(self._truths) > MAX_TRUTHS:
                self._truths.popitem(last=False)

    def truths(self) -> dict[str, str]:
        with self._lock:
            return dict(self._truths)
