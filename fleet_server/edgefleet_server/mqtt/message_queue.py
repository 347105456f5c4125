"""A bounded queue of devices' messages, with a thread that takes them in batches.

Devices repeat what is not answered, so a backlog would breed more work. In a backlog, therefore,
a message takes the place of the one that it repeats or outdates.
"""

import logging
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from edgefleet_ota.topics import Channel

log = logging.getLogger(__name__)

MAX_BYTES = 32 * 2**20
MAX_FROM_ONE = 128  # So a device waits behind no more than these from each other one.
BATCH_MESSAGES, BATCH_BYTES = 500, 2**20
SMALL_BATCH, BATCH_SECONDS = 150, 0.5
BACKLOG = 200
_OVERHEAD_BYTES = 400


class Message(NamedTuple):
    device: str
    channel: Channel
    payload: bytes

    @property
    def subject(self) -> Hashable:
        """The key under which a newer message replaces this one.

        A status says all there is, and a batch starts from the oldest record with no receipt.
        """
        return self[:2] if self.channel in (Channel.STATUS, Channel.TELEMETRY) else self


class MessageQueue:
    def __init__(
        self, name: str, handle: Callable[[list[Message]], None], linger_seconds: float = 0
    ) -> None:
        """Makes a queue. While busy it lingers to gather a batch, as a commit costs much."""
        self._handle, self._linger = handle, linger_seconds
        self._waiting: OrderedDict[Hashable, Message] = OrderedDict()
        self._senders: Counter[str] = Counter()
        self._bytes = 0
        self._changed = threading.Condition()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name)

    def __len__(self) -> int:
        return len(self._waiting)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        with self._changed:
            self._stopping.set()
            self._changed.notify()
        self._thread.join()

    def has_had_its_share(self, device: str) -> bool:
        return self._senders[device] >= MAX_FROM_ONE

    def offer(self, message: Message) -> bool:
        """Adds a message, and returns False if the queue is full."""
        with self._changed:
            if self._bytes > MAX_BYTES:
                return False
            key = message.subject if len(self) >= BACKLOG else object()
            if outdated := self._waiting.get(key):
                self._forget(outdated)
            self._waiting[key] = message
            self._senders[message.device] += 1
            self._bytes += len(message.payload) + _OVERHEAD_BYTES
            self._changed.notify()
        return True

    def _run(self) -> None:
        most = SMALL_BATCH
        while batch := self._take(most):
            began = time.monotonic()
            try:
                self._handle(batch)
            except Exception:
                log.exception("Dropped %d messages. Their devices will repeat them.", len(batch))
            # It grows only while batches are quick, since other writers wait for each one.
            in_time = int(len(batch) * BATCH_SECONDS / max(time.monotonic() - began, 1e-6))
            most = max(SMALL_BATCH, min(BATCH_MESSAGES, 2 * len(batch), in_time))
            if len(self) < most:
                self._stopping.wait(self._linger * min(1, (len(batch) - 1) / 20))

    def _take(self, most: int) -> list[Message]:
        """Waits for the next batch, which is empty once the queue is closed."""
        batch: list[Message] = []
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._stopping.is_set())
            floor = self._bytes - BATCH_BYTES
            while self._waiting and len(batch) < most and self._bytes > floor:
                batch.append(message := self._waiting.popitem(last=False)[1])
                self._forget(message)
        return [] if self._stopping.is_set() else batch

    def _forget(self, message: Message) -> None:
        self._senders[message.device] -= 1
        self._bytes -= len(message.payload) + _OVERHEAD_BYTES
