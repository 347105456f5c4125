"""Edgefleet's own routes: inputs in and predictions out, true labels, and cameras' results."""

import asyncio
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from edgefleet_agent.api.admission import Admission
from edgefleet_agent.api.connections import Connection, connection_of
from edgefleet_agent.api.replies import json_reply
from edgefleet_agent.api.uploads import Upload
from edgefleet_agent.cameras.feed import Feed
from edgefleet_agent.device import Device
from edgefleet_agent.serving.call import BusyError
from edgefleet_agent.serving.wire import File, RawFrame
from edgefleet_common.errors import InputError

MAX_LABEL_BYTES = 2**16
MAX_SUBSCRIBERS = 32  # For each camera,
MAX_SUBSCRIBERS_IN_ALL = 128  # or its share of these.
RESULTS_KEPT = 16  # For a subscriber that falls behind. It loses the oldest.


class _Label(msgspec.Struct):
    id: str
    label: str | int


class Routes:
    def __init__(
        self, device: Device, admission: Admission, feeds: Mapping[str, Feed], stop: threading.Event
    ) -> None:
        self._device, self._admission, self._feeds, self._stop = device, admission, feeds, stop
        self.routes = [
            Route("/v1/models/{name}/predict", self._predict, methods=["POST"]),
            Route("/v1/models/{name}/labels", self._label, methods=["POST"]),
            Route("/v1/models", lambda _: json_reply(device.statuses())),
            Route(
                "/v1/cameras", lambda _: json_reply({n: it.describe() for n, it in feeds.items()})
            ),
            Route("/v1/cameras/{name}/results", self._results),
        ]

    async def _predict(self, request: Request) -> Response:
        with self._admission.receiving(name := request.path_params["name"]) as call:
            reply = await self._admission.ask(name, call, request, _question(request))
        return json_reply(reply.document(name))

    async def _label(self, request: Request) -> Response:
        device, name = self._device, request.path_params["name"]
        station = device.stations.serving(name)
        try:
            told = msgspec.json.decode(await Upload(request, MAX_LABEL_BYTES).read(), type=_Label)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(f'Send {{"id": ..., "label": ...}}: {error}.') from error
        held = device.stations.records[name].held
        correct, label = await run_in_threadpool(
            device.labels.post, name, held, told.id, told.label
        )
        station.recent.add_truth(told.id, label)
        return json_reply({"correct": correct})

    async def _results(self, request: Request) -> Response:
        if (feed := self._feeds.get(request.path_params["name"])) is None:
            raise HTTPException(404, "There is no such camera. See /v1/cameras.")
        most = min(MAX_SUBSCRIBERS, MAX_SUBSCRIBERS_IN_ALL // len(self._feeds))
        if len(feed.subscribers) >= most:
            raise BusyError(f"A camera has at most {most} subscribers.")
        events = self._events(feed, connection_of(request))
        return StreamingResponse(events, media_type="text/event-stream")

    async def _events(self, feed: Feed, connection: Connection) -> AsyncIterator[bytes]:
        results: asyncio.Queue[bytes] = asyncio.Queue(RESULTS_KEPT)
        loop = asyncio.get_running_loop()

        def keep(result: bytes) -> None:
            if results.full():
                results.get_nowait()
            results.put_nowait(result)

        def deliver(result: bytes) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(keep, result)

        feed.subscribers |= {deliver}
        try:
            with connection.waiting():
                while not self._stop.is_set():
                    try:
                        yield b"data: %b\n\n" % await asyncio.wait_for(results.get(), 2)
                    except asyncio.TimeoutError:
                        yield b": waiting\n\n"
        finally:
            feed.subscribers -= {deliver}


def _question(request: Request) -> File | RawFrame:
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InputError("Send the file itself, not a form: curl --data-binary @photo.jpg")
    if not request.scope["query_string"]:
        return File()
    try:
        fields = {key: value.lower() for key, value in request.query_params.items()}
        return msgspec.convert(fields, RawFrame, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"A raw frame needs ?format=&width=&height=: {error}.") from error
