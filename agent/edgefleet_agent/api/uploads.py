"""Reads a request's body, within a limit of size and of time."""

import asyncio
import time
import zlib
from collections.abc import Awaitable, Callable

from starlette.exceptions import HTTPException
from starlette.requests import Request

from edgefleet_common.errors import InputError, TooLargeError

UPLOAD_SECONDS = 60


class Upload:
    def __init__(self, request: Request, limit: int) -> None:
        self._request, self._limit = request, limit
        self._task = asyncio.current_task()
        self.body = bytearray()
        self.heard = time.monotonic()

    def end(self) -> None:
        """While it is being read. Its caller gets 408."""
        assert self._task is not None
        self._task.cancel()

    async def read(self, hold: Callable[[int], Awaitable[None]] | None = None) -> bytearray:
        """`hold` hears of each piece before it is kept, and may refuse it."""
        headers, body = self._request.headers, self.body
        encoding = headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise HTTPException(415, "A body may be compressed with gzip or deflate.")
        expander = None if encoding == "identity" else zlib.decompressobj(zlib.MAX_WBITS | 32)
        self._check_size(int(headers.get("content-length", 0)))
        # Cheaper than a task for each request.
        timer = asyncio.get_running_loop().call_later(UPLOAD_SECONDS, self.end)
        try:
            async for piece in self._request.stream():
                self.heard = time.monotonic()
                if expander:
                    piece = expander.decompress(piece, self._limit + 1 - len(body))
                self._check_size(len(body) + len(piece))
                if hold and piece:
                    await hold(len(piece))
                body += piece
        except zlib.error as error:
            raise InputError(f"The body is not valid {encoding}.") from error
        except asyncio.CancelledError:
            message = f"The body stalled, or did not arrive within {UPLOAD_SECONDS} s."
            raise HTTPException(408, message) from None
        finally:
            timer.cancel()
        if not body:
            raise InputError(
                "The body is empty. Send the file itself: curl --data-binary @photo.jpg"
            )
        return body

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise TooLargeError(f"The request is past the limit of {self._limit / 2**20:g} MiB.")
