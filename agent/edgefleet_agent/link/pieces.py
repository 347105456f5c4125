"""Sends the pieces of an upload over whichever connection is open, within the device's rate."""

import queue
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

import msgspec

from edgefleet_agent.device import Device
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.formats import decode
from edgefleet_ota.transfer.upload import MAX_BYTES_PER_SECOND

R = TypeVar("R")


class Pieces(Generic[R]):
    def __init__(self, device: Device, reply: type[R]) -> None:
        self._device, self._kind = device, reply
        self._replies: queue.Queue[R] = queue.Queue(4)
        self.send: Callable[[bytes], None] = lambda piece: None  # Over the last connection.
        self.silent_seconds = 0.0  # Spent waiting for replies, since the last came.

    def deliver(self, payload: bytes) -> None:
        with suppress(EdgefleetError, queue.Full):
            self._replies.put_nowait(decode(payload, self._kind, "server's message"))

    def exchange(self, piece: msgspec.Struct, is_its_reply: Callable[[R], bool]) -> R | None:
        """None if no reply comes in time."""
        device, start = self._device, time.monotonic()
        device.stopping.check()
        self.send(payload := msgspec.msgpack.encode(piece))
        reply, size = self._await(is_its_reply), len(payload)
        self.silent_seconds = 0 if reply else self.silent_seconds + time.monotonic() - start
        device.stopping.wait(max(device.bandwidth.wait_after(size), size / MAX_BYTES_PER_SECOND))
        return reply

    def _await(self, is_its_reply: Callable[[R], bool]) -> R | None:
        deadline = time.monotonic() + self._device.settings.now.reply_timeout_seconds
        with suppress(queue.Empty):
            while True:
                reply = self._replies.get(timeout=max(0, deadline - time.monotonic()))
                if is_its_reply(reply):
                    return reply
        return None
