"""Memory that a posted frame is read into, and that the worker then sees without a copy.

There is one buffer, which is kept while frames keep coming. A frame that finds it in use goes
through the worker's socket, as any other body does. All runs on the event loop.
"""

import asyncio
from contextlib import suppress

from edgefleet_agent.serving.wire import SharedMemory

LEAST_BYTES = 2**20  # A smaller frame is quicker to copy than to map.
KEPT_SECONDS = 5


class FrameBuffer:
    def __init__(self) -> None:
        self._memory: SharedMemory | None = None
        self._expiry: asyncio.TimerHandle | None = None

    def lend(self, size: int) -> memoryview | None:
        """Room for a frame, which stays as it is while anybody holds a view of it."""
        if size < LEAST_BYTES or self._is_lent():
            return None
        if self._memory is None or len(self._memory) != size:
            self._memory = None
            with suppress(OSError):
                self._memory = SharedMemory.create(size)
        if self._expiry:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(KEPT_SECONDS, self._let_go)
        return None if self._memory is None else memoryview(self._memory)

    def _is_lent(self) -> bool:
        try:
            if self._memory is not None:
                self._memory.resize(len(self._memory))  # Python refuses while a view exists.
        except BufferError:
            return True
        return False

    def _let_go(self) -> None:
        self._memory = None
