"""Lets a bounded number of requests and bytes wait, and answers the rest with 503 at once.

Each model has its own share of both, so a slow one cannot starve another. A body that names its
model counts for its route until it is whole. A request takes its place in the queue only then, and
loses it when its caller goes. All runs on the event loop.
"""

import asyncio
import time
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cache, partial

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
ROUTE_BODIES = 4  # A route's share holds at most this many of its largest.
UPLOAD_SECONDS = 60
STALLED_SECONDS = 1  # An upload that is silent for this long gives way when room is short.
THREADS = 6  # For each model. Each worker that is late with a request keeps one.

Body = bytearray | memoryview


class Upload:
    """A request's body, read within a limit of size and of time."""

    def __init__(self, request: Request, limit: int, frames: FrameBuffer | None = None) -> None:
        self._request, self._limit, self._frames = request, limit, frames
        self.task = asyncio.current_task()
        self.size = 0  # So far.
        self.heard = time.monotonic()

    def end(self) -> None:
        """Stops reading the body. Its caller gets 408."""
        assert self.task is not None
        self.task.cancel()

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


@dataclass
class _Held:
    """The bytes of one body, and whose share they count for."""

    owner: str  # A model's name, or a route's path.
    most: int = MAX_WAITING_BYTES  # For that share.
    size: int = 0


class Admission:
    def __init__(self, dispatchers: Dispatchers) -> None:
        self._dispatchers = dispatchers
        self._threads = cache(lambda _model, count: ThreadPoolExecutor(count))
        self._held: dict[Request, _Held] = {}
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
        async with self._holding(request, _Held(name), MAX_BODY_BYTES, frames) as data:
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
        # Only chats overlap. Every answer wakes each thread that waits, so the others get few.
        count = THREADS + MAX_CONCURRENCY * isinstance(question, wire.Chat)
        try:
            job = self._threads(dispatcher.name, count).submit(
                dispatcher.answer, call, question, data
            )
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
        """Reads a body that names its model itself."""
        return self._holding(request, _Held(request.scope["path"], ROUTE_BODIES * limit), limit)

    @asynccontextmanager
    async def _holding(
        self, request: Request, held: _Held, limit: int, frames: FrameBuffer | None = None
    ) -> AsyncIterator[Body]:
        self._uploads.add(upload := Upload(request, limit, frames))
        self._held[request] = held
        try:
            data = await upload.read(partial(self._hold, held))
            self._uploads.discard(upload)
            yield data
        finally:
            self._uploads.discard(upload)
            self._release(self._held.pop(request))

    async def _hold(self, held: _Held, size: int) -> None:
        if not self._has_room(held, size):
            await self._end_stalled()
            if not self._has_room(held, size):
                raise _busy(held.owner)
        self._bytes[held.owner] += size
        held.size += size

    def _release(self, held: _Held) -> None:
        self._bytes[held.owner] -= held.size

    async def ask_with(
        self, name: str, call: Call, request: Request, question: wire.Request, data: Body
    ) -> Reply:
        """As `ask`, for a request whose body `read` holds."""
        if (before := self._held[request]).owner != name:
            self._release(before)
            self._held[request] = held = _Held(name)
            await self._hold(held, before.size)
        self._check_queue(name)
        return await self._queue(self._dispatchers.serving(name), call, request, question, data)

    def _models(self) -> int:
        return sum(bool(it.current) for it in self._dispatchers.records.values()) or 1

    def _check_queue(self, name: str) -> None:
        if self._queued[name] >= min(MAX_WAITING, MAX_WAITING_IN_ALL // self._models()):
            raise _busy(name)

    def _has_room(self, held: _Held, size: int) -> bool:
        if self._bytes.total() + size <= MAX_WAITING_BYTES:
            return True
        return self._bytes[held.owner] + size <= min(held.most, MAX_WAITING_BYTES // self._models())

    async def _end_stalled(self) -> None:
        since, own = time.monotonic() - STALLED_SECONDS, asyncio.current_task()
        stalled = [
            it for it in self._uploads if it.task is not own and it.size and it.heard < since
        ]
        for upload in stalled:
            upload.end()
        while not self._uploads.isdisjoint(stalled):
            await asyncio.sleep(0)


def _busy(name: str) -> BusyError:
    return BusyError(f"Too much is already waiting for {name}. Try again shortly.")
