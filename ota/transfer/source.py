"""Where a device's bytes come from. Nothing that a source says is trusted."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from ota.errors import TamperedError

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


class Metered:
    """Counts the bytes of a source and holds them to a rate, over all its streams together.

    `pause` sleeps for so many seconds, often none. It may raise, to call the transfer off.
    """

    def __init__(
        self,
        source: Source,
        count: Callable[[int], None],
        rate: Callable[[], int | None],
        pause: Callable[[float], None],
    ) -> None:
        self._source = source
        self._count = count
        self._rate = rate
        self._pause = pause
        self._lock = threading.Lock()
        self._due = time.monotonic()

    def stream(self, name: str, offset: int = 0) -> Iterator[bytes]:
        for chunk in self._source.stream(name, offset):
            with self._lock:
                self._count(len(chunk))
            yield chunk
            with self._lock:
                now, rate = time.monotonic(), self._rate()
                # A stall earns at most a second of credit, so no long burst follows it.
                self._due = due = max(self._due, now - 1) + len(chunk) / rate if rate else now
            self._pause(max(0, due - now))
