"""Which chunks to ask for, and when to ask again. No I/O: the time arrives as an argument."""

import math

from edgefleet_ota.errors import NotFoundError, TransferError
from edgefleet_ota.transfer.chunks import Chunk, Outcome
from edgefleet_ota.transfer.source import CHUNK_BYTES

MAX_IN_FLIGHT = 16  # Fills 10 Mbit/s across a round trip of 600 ms.
# A deeper queue on a slow link would hold up heartbeats, and be lost with the connection.
LONGEST_QUEUE_SECONDS = 2.0
OVERTAKES_THAT_MEAN_LOSS = 3
REORDERING_SECONDS = 0.25  # Replicas share a download's requests, and one may lag.
MAX_STALLS = 4
BUSY_SECONDS = 0.5


class Window:
    def __init__(self, name: str, offset: int, timeout: float) -> None:
        self._name = name
        self._head = offset  # The next chunk to hand over.
        self._next = offset  # The next chunk to ask for.
        self._size: int | None = None
        self._width = 2
        self._timeout = timeout
        self._asked: dict[int, tuple[float, int]] = {}  # When, and with how wide a window.
        self._arrived: dict[int, bytes] = {}
        self._overtakes = 0
        self._stalls = 0
        self._deadline = self._lost_at = math.inf

    @property
    def finished(self) -> bool:
        return self._size is not None and self._head >= self._size

    @property
    def due(self) -> float:
        """When to look for requests again, if nothing arrives."""
        return min(self._deadline, self._lost_at)

    def requests(self, now: float) -> list[int]:
        """The offsets to ask for now."""
        offsets = []
        if now >= self._deadline:
            self._stalls += 1
            if self._stalls > MAX_STALLS:
                raise TransferError("The server stopped answering during a download.")
            offsets = list(self._asked)[: 1 if self._stalls > 1 else None]
        elif now >= self._lost_at and self._head in self._asked:
            offsets = [self._head]
        end = self._head + 1 if self._size is None else self._size
        while self._next < min(end, self._head + self._width * CHUNK_BYTES):
            offsets.append(self._next)
            self._next += CHUNK_BYTES
        if self._head in offsets:
            self._overtakes, self._lost_at = 0, math.inf
        if offsets:
            self._asked.update(dict.fromkeys(offsets, (now, self._width)))
            self._deadline = now + self._timeout * 2**self._stalls
        return offsets

    def receive(self, chunk: Chunk, now: float) -> None:
        if chunk.offset not in self._asked:
            return
        if chunk.outcome is Outcome.NOT_FOUND:
            raise NotFoundError(f"The server does not have {self._name}.")
        if chunk.outcome is Outcome.BUSY:
            self._stalls, self._deadline = 0, now + BUSY_SECONDS
            return
        size = chunk.size if self._size is None else self._size
        if len(chunk.data) != min(CHUNK_BYTES, max(0, size - chunk.offset)):
            return
        self._size = size
        self._arrived[chunk.offset] = chunk.data
        self._overtakes += 1
        if chunk.offset == self._head:
            self._overtakes, self._lost_at = 0, math.inf
        elif self._overtakes == OVERTAKES_THAT_MEAN_LOSS:
            self._lost_at = now + REORDERING_SECONDS
        asked, width = self._asked.pop(chunk.offset)
        waited = now - asked
        # Scaled from the width that caused the wait, so that it settles and does not swing.
        fitting = round(width * LONGEST_QUEUE_SECONDS / max(waited, 1e-3))
        self._width = min(max(fitting, self._width - 1, 1), self._width + 3, MAX_IN_FLIGHT)
        # A link so slow that one chunk outlasts the timeout must not get everything twice.
        self._timeout = max(self._timeout, min(3 * waited, 120))
        self._stalls, self._deadline = 0, now + self._timeout

    def take(self) -> bytes:
        """The next chunk in order, or nothing yet."""
        data = self._arrived.pop(self._head, b"")
        self._head += len(data)
        return data
