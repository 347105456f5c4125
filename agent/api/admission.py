"""Lets a bounded number of requests and bytes wait, and answers the rest with 503 at once.

Each model has its own queue, so a slow one cannot starve another. All runs on the event loop.
"""

import asyncio
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from starlette.exceptions import HTTPException
from starlette.requests import Request

from agent.core import Core
from agent.serving import wire
from agent.serving.station import NotServingError, Reply
from device_targets.errors import InputError, TooLargeError

MAX_WAITING = 64  # For each model.
MAX_BODY_BYTES = 64 * 2**20
MAX_WAITING_BYTES = 2 * MAX_BODY_BYTES  # For all together.
UPLOAD_SECONDS = 60
THREADS = 4  # For each model. A worker takes one request at a time, but a switch has two workers.


class BusyError(NotServingError):
    code = "busy"


class Admission:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._threads: dict[str, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(THREADS)
        )
        self._bytes = 0
        self.waiting: Counter[str] = Counter()
        self.refused: Counter[str] = Counter()

    async def ask(self, name: str, request: Request, question: wire.Request) -> Reply:
        station, held = self._core.serving(name), 0

        def hold(size: int) -> None:
            nonlocal held
            if self._bytes + size > MAX_WAITING_BYTES or self.waiting[name] > MAX_WAITING:
                self.refused[name] += 1
                raise BusyError(f"Too much is already waiting for {name}. Try again shortly.")
            self._bytes, held = self._bytes + size, held + size

        self.waiting[name] += 1
        try:
            hold(0)
            data = await read_body(request, MAX_BODY_BYTES, hold)
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads[name], station.ask, question, data)
        finally:
            self.waiting[name] -= 1
            self._bytes -= held


async def read_body(
    request: Request, limit: int, hold: Callable[[int], None] = lambda size: None
) -> bytearray:
    """`hold` hears of each piece before it is kept, and may refuse it."""
    body, encoding = bytearray(), request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise HTTPException(415, "A body may be compressed with gzip or deflate.")
    expander = None if encoding == "identity" else zlib.decompressobj(zlib.MAX_WBITS | 32)
    _check_size(int(request.headers.get("content-length", 0)), limit)
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task is not None
    timer = loop.call_later(UPLOAD_SECONDS, task.cancel)  # Cheaper than a task for each request.
    try:
        async for piece in request.stream():
            piece = expander.decompress(piece, limit + 1 - len(body)) if expander else piece
            _check_size(len(body) + len(piece), limit)
            hold(len(piece))
            body += piece
    except zlib.error as error:
        raise InputError(f"The body is not valid {encoding}.") from error
    except asyncio.CancelledError:
        raise HTTPException(408, f"The body did not arrive within {UPLOAD_SECONDS} s.") from None
    finally:
        timer.cancel()
    if not body:
        raise InputError("The body is empty. Send the file itself: curl --data-binary @photo.jpg")
    return body


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(f"The request is past the limit of {limit / 2**20:g} MiB.")
