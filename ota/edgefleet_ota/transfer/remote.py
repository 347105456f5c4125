"""The server as a source, over one connection."""

import queue
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec

from edgefleet_ota.errors import MalformedError, TransferError
from edgefleet_ota.transfer.chunks import Chunk, Fetch, parse_chunk
from edgefleet_ota.transfer.window import MAX_IN_FLIGHT, Window

TICK_SECONDS = 0.1


class Remote:
    def __init__(
        self, send: Callable[[bytes], None], lost: Callable[[], bool], timeout: float = 8
    ) -> None:
        """`timeout` is how many seconds of silence mean that a request was lost."""
        self._send = send
        self._lost = lost
        self._timeout = timeout
        self._inboxes: dict[int, queue.Queue[Chunk]] = {}

    def deliver(self, payload: bytes) -> None:
        """Take a message from the network. A damaged or unwanted one is as good as lost."""
        with suppress(MalformedError, KeyError, queue.Full):
            chunk = parse_chunk(payload)
            self._inboxes[chunk.stream].put_nowait(chunk)

    def stream(self, name: str, offset: int = 0) -> Iterator[bytes]:
        stream = secrets.randbits(32)
        inbox = self._inboxes[stream] = queue.Queue(4 * MAX_IN_FLIGHT)
        window = Window(name, offset, self._timeout)
        try:
            while not window.finished:
                if data := window.take():
                    yield data
                    continue
                if self._lost() and inbox.empty():
                    raise TransferError("The connection was lost during a download.")
                if inbox.empty():  # What has already arrived is not late, however slow we were.
                    for start in window.requests(time.monotonic()):
                        self._send(msgspec.json.encode(Fetch(stream, name, start)))
                try:
                    window.receive(inbox.get(timeout=TICK_SECONDS), time.monotonic())
                except queue.Empty:
                    yield b""
        finally:
            del self._inboxes[stream]
