"""Where a device's bytes come from. Nothing that a source says is trusted."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from edgefleet_ota.errors import TamperedError

CHUNK_BYTES = 48 * 1024


class Source(Protocol):
    def stream(self, name: str, offset: int = 0) -> Iterator[bytes]:
        """The object's chunks in order, all but the last of CHUNK_BYTES.

        While it waits it yields empty bytes, so that its reader can give up.
        """
        ...


def bounded(source: Source, name: str, offset: int, limit: int) -> Iterator[bytes]:
    for chunk in filter(None, source.stream(name, offset)):
        offset += len(chunk)
        if offset > limit:
            raise TamperedError(f"{name} is longer than the {limit} bytes that it may have.")
        yield chunk


def read_all(source: Source, name: str, limit: int) -> bytes:
    return b"".join(bounded(source, name, 0, limit))


class RateLimit:
    """Holds any number of streams together to a rate, in bytes a second."""

    def __init__(self, rate: Callable[[], int | None]) -> None:
        self._rate = rate
        self._lock = threading.Lock()
        self._due = time.monotonic()

    def wait_after(self, size: int) -> float:
        with self._lock:
            now, rate = time.monotonic(), self._rate()
            # A stall earns at most a second of credit, so no long burst follows it.
            self._due = max(self._due, now - 1) + size / rate if rate else now
            return max(0, self._due - now)


class Metered:
    """Counts the bytes of a source, and keeps them to a rate limit.

    `pause` sleeps for so many seconds, often none. It may raise, to cancel the transfer.
    """

    def __init__(
        self,
        source: Source,
        count: Callable[[int], None],
        limit: RateLimit,
        pause: Callable[[float], None],
    ) -> None:
        self._source, self._count, self._limit, self._pause = source, count, limit, pause
        self._counting = threading.Lock()

    def stream(self, name: str, offset: int = 0) -> Iterator[bytes]:
        for chunk in self._source.stream(name, offset):
            with self._counting:
                self._count(len(chunk))
            yield chunk
            self._pause(self._limit.wait_after(len(chunk)))
