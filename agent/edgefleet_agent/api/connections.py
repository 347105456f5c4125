"""Keeps the API's connections within the agent's open files, whatever its callers leak.

Past the limit, each new connection closes the one that has been silent for longest. One that waits
for an answer is never closed. All runs on the event loop.
"""

import asyncio
import resource
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from starlette.requests import Request
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_CONNECTIONS = 640  # Every file of the agent must stay below 1,024, which select() needs.
SHARE_OF_FILES = 5 / 8
ACCEPTED_AT_ONCE = 16  # A few times as many are open before the limit can act.
BACKLOG = 2048


class Connections:
    def __init__(self) -> None:
        # Those that may be closed, the longest silent first.
        self.new: OrderedDict[Connection, None] = OrderedDict()  # Without a whole request yet.
        self.used: OrderedDict[Connection, None] = OrderedDict()
        self.open: set[Connection] = set()

    def make_room(self) -> None:
        """Closes idle connections past the limit. New and used ones cannot crowd each other out."""
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        limit = max(ACCEPTED_AT_ONCE, min(MAX_CONNECTIONS, int(files * SHARE_OF_FILES)))
        while len(self.open) > limit and (self.new or self.used):
            idle = self.new if len(self.new) > limit // 4 or not self.used else self.used
            self.forget(oldest := next(iter(idle)))
            oldest.transport.abort()

    def forget(self, connection: "Connection") -> None:
        self.open.discard(connection)
        self.protect(connection)

    def protect(self, connection: "Connection") -> None:
        self.new.pop(connection, None)
        self.used.pop(connection, None)

    def protocol(self) -> type[asyncio.Protocol]:
        return type("Connection", (Connection,), {"registry": self})


class Connection(HttpToolsProtocol):
    registry: Connections
    _is_waiting = False
    _on_loss: Callable[[], object] | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.app_state = {"connection": self}
        self.registry.open.add(self)
        self.registry.new[self] = None
        self.registry.make_room()

    def data_received(self, data: bytes) -> None:
        for idle in (self.registry.new, self.registry.used):
            if self in idle:
                idle.move_to_end(self)
        super().data_received(data)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self.registry.protect(self)  # Until its handler has had its turn, and may be waiting.
        self.loop.call_soon(self._note_if_idle)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.registry.forget(self)
        self.app_state = {}  # Or the cycle would keep its buffers until a collection.
        if self._on_loss:
            self._on_loss()

    @contextmanager
    def waiting(self, on_loss: Callable[[], object] | None = None) -> Iterator[None]:
        """Keeps the connection open until its answer. Calls `on_loss` if the caller leaves."""
        self.registry.protect(self)
        self._is_waiting, self._on_loss = True, on_loss
        self.flow.resume_reading()  # A large body pauses it, and only reading shows a loss.
        if on_loss and self not in self.registry.open:
            on_loss()
        try:
            yield
        finally:
            self._is_waiting, self._on_loss = False, None
            self._note_if_idle()

    def _note_if_idle(self) -> None:
        if self in self.registry.open and not self._is_waiting:
            self.registry.used[self] = None


def connection_of(request: Request) -> Connection:
    connection: Connection = request.scope["state"]["connection"]
    return connection
