"""Lets a bounded number of requests and bytes wait, and answers the rest with 503 at once.

Each model has its own share of both, so a slow one cannot starve another. A request takes its place
in the queue only once its body is whole, and loses it when its caller goes. All runs on the event
loop.
"""

import asyncio
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from edgefleet_agent.api.connections import connection_of
from edgefleet_agent.api.frame_buffer import FrameBuffer
from edgefleet_agent.serving import wire
from edgefleet_agent.serving.call import AbandonedError, BusyError, Call, Reply, UnknownModelError
from edgefleet_agent.serving.dispatcher import Dispatcher, Dispatchers
from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_ota.telemetry import Outcome
from edgefleet_targets.chat.spec import MAX_CONCURRENCY

MAX_WAITING = 64  # For each model,
MAX_WAITING_IN_ALL = 384  # or its share of these, so that connections are left for the others.
MAX_BODY_BYTES = 64 * 2**20
MAX_WAITING_BYTES = 2 * MAX_BODY_BYTES  # Past this, a model gets only its own share of it.
UNNAMED = ""  # Stands for the model of a body that has yet to be read.
UPLOAD_SECONDS = 60
STALLED_SECONDS = 1  # An upload that is silent for this long gives way when room is short.
THREADS = 6  # For each model. Each worker that is late with a request keeps one.

Body = bytearray | memoryview


class Upload:
    """A request's body, read within a limit of size and of time."""

    def __init__(self, request: Request, limit: int, frames: FrameBuffer | None = None) -> None:
        self._request, self._limit, self._frames = request, limit, frames
        self._task = asyncio.current_task()
        self.size = 0  # So far.
        self.heard = time.monotonic()

    def end(self) -> None:
        """Stops reading the body. Its caller gets 408."""
        assert self._task is not None
        self._task.cancel()

    async def read(self, hold: Callable[[int], Awaitable[None]] | None = None) -> Body:
        """Reads the whole body. `hold` is told the size of each piece, and may refuse it."""
        headers = self._request.headers
        encoding = headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise HTTPException(415, "A body may be compressed with gzip or deflate.")
        expander = None if encoding == "identity" else zlib.decompressobj(zlib.MAX_WBITS | 32)
        self._check_size(stated := int(headers.get("content-length", 0)))
        body = (self._frames and not expander and self._frames.lend(stated)) or bytearray()
        # Cheaper than a task for each request.
        timer = asyncio.get_running_loop().call_later(UPLOAD_SECONDS, self.end)
        try:
            async for piece in self._request.stream():
                self.heard = time.monotonic()
                if expander:
                    piece = expander.decompress(piece, self._limit + 1 - self.size)
                self._check_size(size := self.size + len(piece))
                if hold and piece:
                    await hold(len(piece))
                body[self.size : size], self.size = piece, size
        except zlib.error as error:
            raise InputError(f"The body is not valid {encoding}.") from error
        except asyncio.CancelledError:
            message = f"The body stalled, or did not arrive within {UPLOAD_SECONDS} s."
            raise HTTPException(408, message) from None
        finally:
            timer.cancel()
        if not self.size:
            raise InputError(
                "The body is empty. Send the file itself: curl --data-binary @photo.jpg"
            )
        return body

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise TooLargeError(f"The request is past the limit of {self._limit / 2**20:g} MiB.")


class Admission:
    def __init__(self, dispatchers: Dispatchers) -> None:
        self._dispatchers = dispatchers
        self._threads: dict[str, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(THREADS)
        )
        self._chat_threads: dict[str, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(THREADS + MAX_CONCURRENCY)
        )
        self._uploads: set[Upload] = set()
        self._frames = FrameBuffer()
        self._bytes: Counter[str] = Counter()
        self._queued: Counter[str] = Counter()
        self.in_flight: Counter[str] = Counter()
        self.refused: Counter[str] = Counter()

    @contextmanager
    def receiving(self, name: str) -> Iterator[Call]:
        """Wraps all that is done for one request, so that it is counted once, however it ends."""
        with self._dispatchers.serving(name).counting(call := Call()):
            self.in_flight[name] += 1
            try:
                yield call
            except (HTTPException, ClientDisconnect, UnknownModelError):
                call.outcome = Outcome.BAD_INPUT
                raise
            except BusyError:
                self.refused[name] += 1
                raise
            finally:
                self.in_flight[name] -= 1

    async def ask(self, name: str, call: Call, request: Request, question: wire.Request) -> Reply:
        frames = self._frames if isinstance(question, wire.RawFrame) else None
        self._check_queue(name)  # Before its body costs anything.
        async with self._holding(name, Upload(request, MAX_BODY_BYTES, frames)) as data:
            return await self.ask_with(name, call, request, question, data)

    async def _queue(
        self,
        dispatcher: Dispatcher,
        call: Call,
        request: Request,
        question: wire.Request,
        data: Body,
    ) -> Reply:
        call.queued = time.monotonic()
        try:
            threads = self._chat_threads if isinstance(question, wire.Chat) else self._threads
            job = threads[dispatcher.name].submit(dispatcher.answer, call, question, data)
        except RuntimeError as error:  # No thread can be started.
            call.is_gone = True
            raise _busy(dispatcher.name) from error
        reply = asyncio.wrap_future(job)

        def drop() -> None:
            call.is_gone = True
            if job.cancel():  # It stays in its queue until a thread is free.
                data.clear() if isinstance(data, bytearray) else data.release()
            reply.cancel()

        self._queued[dispatcher.name] += 1
        try:
            with connection_of(request).waiting(drop):
                return await reply
        except asyncio.CancelledError:
            if call.is_gone:
                raise AbandonedError("The caller has gone.") from None
            raise
        finally:
            self._queued[dispatcher.name] -= 1

    def read(self, request: Request, limit: int) -> AbstractAsyncContextManager[Body]:
        """Reads a body that names its model itself. All such bodies have one share of the room."""
        return self._holding(UNNAMED, Upload(request, limit))

    @asynccontextmanager
    async def _holding(self, name: str, upload: Upload) -> AsyncIterator[Body]:
        held = 0

        async def hold(size: int) -> None:
            nonlocal held
            if not self._has_room(name, size):
                await self._end_stalled(upload)
                if not self._has_room(name, size):
                    raise _busy(name)
            self._bytes[name], held = self._bytes[name] + size, held + size

        self._uploads.add(upload)
        try:
            data = await upload.read(hold)
            self._uploads.discard(upload)
            yield data
        finally:
            self._uploads.discard(upload)
            self._bytes[name] -= held

    async def ask_with(
        self, name: str, call: Call, request: Request, question: wire.Request, data: Body
    ) -> Reply:
        """As `ask`, for a request whose body `read` holds."""
        self._check_queue(name)
        return await self._queue(self._dispatchers.serving(name), call, request, question, data)

    def _models(self) -> int:
        return sum(bool(it.current) for it in self._dispatchers.records.values()) or 1

    def _check_queue(self, name: str) -> None:
        if self._queued[name] >= min(MAX_WAITING, MAX_WAITING_IN_ALL // self._models()):
            raise _busy(name)

    def _has_room(self, name: str, size: int) -> bool:
        return (
            self._bytes.total() + size <= MAX_WAITING_BYTES
            or self._bytes[name] + size <= MAX_WAITING_BYTES // self._models()
        )

    async def _end_stalled(self, own: Upload) -> None:
        since = time.monotonic() - STALLED_SECONDS
        stalled = [it for it in self._uploads if it is not own and it.size and it.heard < since]
        for upload in stalled:
            upload.end()
        while not self._uploads.isdisjoint(stalled):
            await asyncio.sleep(0)


def _busy(name: str) -> BusyError:
    return BusyError(f"Too much is already waiting for {name or 'this device'}. Try again shortly.")
