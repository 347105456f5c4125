"""The routes of the local API: Edgefleet's own under /v1, and the standard ones under /v2."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated, Protocol

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from edgefleet_agent.api.admission import Admission
from edgefleet_agent.api.connections import Connection, connection_of
from edgefleet_agent.cameras.feed import CameraFeed
from edgefleet_agent.cameras.feeds import Cameras
from edgefleet_agent.monitoring.feedback import LabelFeedback
from edgefleet_agent.monitoring.monitor import Monitor
from edgefleet_agent.outputs.delivery import Outputs
from edgefleet_agent.samples.keeper import Samples
from edgefleet_agent.serving.call import BusyError, NotServingError, UnknownModelError
from edgefleet_agent.serving.dispatcher import Dispatcher, Dispatchers
from edgefleet_agent.serving.wire import File, Infer, RawFrame
from edgefleet_agent.state.sealing.vault import LockedError
from edgefleet_common.errors import InputError
from edgefleet_common.listen import is_loopback
from edgefleet_ota.formats import Count
from edgefleet_ota.messages import ModelStatus
from edgefleet_targets.tasks import Tuning

MAX_SUBSCRIBERS = 32  # For each camera,
MAX_SUBSCRIBERS_IN_ALL = 128  # or its share of these.
MAX_EVENTS = 1000  # In one reply.
RESULTS_KEPT = 16  # For a subscriber that falls behind. It loses the oldest.
_TUNABLE = ("score_threshold", "iou_threshold", "top_k")
_HEADER_LENGTH = "Inference-Header-Content-Length"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class DeviceView(Protocol):
    """What the API needs of the device."""

    cameras: Cameras
    dispatchers: Dispatchers
    labels: LabelFeedback
    monitor: Monitor
    outputs: Outputs
    samples: Samples

    def statuses(self) -> dict[str, ModelStatus]: ...


class _EventQuery(msgspec.Struct, forbid_unknown_fields=True):
    after: Count = 0
    limit: Annotated[int, msgspec.Meta(ge=1, le=MAX_EVENTS)] = MAX_EVENTS


class V1Routes:
    """Inputs in and predictions out, and cameras' results."""

    def __init__(
        self, device: DeviceView, admission: Admission, stop: threading.Event, *, has_token: bool
    ) -> None:
        self._has_token = has_token
        self._device, self._admission, self._stop = device, admission, stop
        self.routes = [
            Route("/v1/models/{name}/predict", self._predict, methods=["POST"]),
            Route("/v1/cameras", self._cameras),
            Route("/v1/cameras/{name}/results", self._results),
            Route("/v1/cameras/{name}/snapshot", self._snapshot),
            Route("/v1/events", self._stored_events),
            Route("/v1/events/{id}/picture", self._picture),
            Route("/v1/outputs", lambda _: json_reply(device.outputs.describe())),
        ]

    async def _predict(self, request: Request) -> Response:
        with self._admission.receiving(name := request.path_params["name"]) as call:
            question, call.tuning = _question(request)
            active = self._device.dispatchers.serving(name).active
            if call.tuning and active and not active.worker.loaded.can_tune:
                raise InputError(f"{name} has no classes, so it takes no threshold or top_k.")
            reply = await self._admission.ask(name, call, request, question)
        return json_reply(reply.document(name))

    async def _cameras(self, _: Request) -> Response:
        return json_reply({name: it.describe() for name, it in self._device.cameras.feeds.items()})

    def _stored_events(self, request: Request) -> Response:
        try:
            asked = msgspec.convert(dict(request.query_params), _EventQuery, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"Ask for ?after=ID, and perhaps &limit=: {error}.") from error
        if (events := self._device.outputs.store.after(asked.after, asked.limit)) is None:
            raise NotServingError("The events cannot be read from the disk just now.")
        return json_reply(events)

    def _picture(self, request: Request) -> Response:
        self.check_host(request)
        given, store = request.path_params["id"], self._device.outputs.store
        try:
            jpeg = store.picture(int(given)) if given.isdecimal() and len(given) < 19 else None
        except LockedError as error:
            raise NotServingError(str(error)) from error
        if not jpeg:
            raise HTTPException(404, "That event has no picture, or its picture has made room.")
        return Response(jpeg, media_type="image/jpeg")

    def _snapshot(self, request: Request) -> Response:
        self.check_host(request)
        jpeg = self._feed(request).snapshot()
        return Response(jpeg, headers={"Cache-Control": "no-store"}, media_type="image/jpeg")

    def check_host(self, request: Request) -> None:
        """A page in the device's browser could point a name of its own at the loopback address."""
        if request.client and not (self._has_token or is_loopback(request.url.hostname or "")):
            raise HTTPException(403, "Ask for inputs at 127.0.0.1, or set the agent's token_file.")

    def _feed(self, request: Request) -> CameraFeed:
        if (feed := self._device.cameras.feeds.get(request.path_params["name"])) is None:
            raise HTTPException(404, "There is no such camera. See /v1/cameras.")
        return feed

    async def _results(self, request: Request) -> Response:
        feed, feeds = self._feed(request), self._device.cameras.feeds
        most = min(MAX_SUBSCRIBERS, MAX_SUBSCRIBERS_IN_ALL // max(1, len(feeds)))
        if len(feed.subscribers) >= most:
            raise BusyError(f"A camera has at most {most} subscribers.")
        events = self._events(feed, connection_of(request))
        return StreamingResponse(events, media_type="text/event-stream")

    async def _events(self, feed: CameraFeed, connection: Connection) -> AsyncIterator[bytes]:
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
                while not (self._stop.is_set() or feed.ended.is_set()):
                    try:
                        yield b"data: %b\n\n" % await asyncio.wait_for(results.get(), 2)
                    except asyncio.TimeoutError:
                        yield b": waiting\n\n"
        finally:
            feed.subscribers -= {deliver}


def _question(request: Request) -> tuple[File | RawFrame, Tuning | None]:
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InputError("Send the file itself, not a form: curl --data-binary @photo.jpg")
    if not request.scope["query_string"]:
        return File(), None
    fields = {key: value.lower() for key, value in request.query_params.items()}
    asked = {key: fields.pop(key) for key in _TUNABLE if key in fields}
    try:
        tuning = msgspec.convert(asked, Tuning, strict=False) if asked else None
        return msgspec.convert(fields, RawFrame, strict=False) if fields else File(), tuning
    except msgspec.ValidationError as error:
        raise InputError(
            f"{error}. A raw frame needs ?format=&width=&height=, and any request may give "
            f"{', '.join(_TUNABLE)}."
        ) from error


class V2Routes:
    """The Open Inference Protocol. Workers read and write its bodies."""

    def __init__(self, dispatchers: Dispatchers, admission: Admission) -> None:
        self._dispatchers, self._admission = dispatchers, admission
        self.routes = [
            *(Route(path, _describe_server) for path in ("/v2", "/v2/")),
            Route("/v2/health/live", _live),
            Route("/v2/health/ready", self._ready),
        ]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            self.routes += [
                Route(f"{model}/infer", self._infer, methods=["POST"]),
                Route(f"{model}/ready", self._model_ready),
                Route(model, self._describe_model),
            ]

    async def _ready(self, _: Request) -> Response:
        installed = [name for name, it in self._dispatchers.records.items() if it.current]
        ready = all(self._dispatchers.serving(name).is_ready for name in installed)
        return json_reply({"live": True, "ready": ready}, 200 if ready else 503)

    async def _model_ready(self, request: Request) -> Response:
        dispatcher = self._dispatcher(request)
        document = {"name": dispatcher.name, "ready": dispatcher.is_ready}
        return json_reply(document, 200 if document["ready"] else 503)

    def _describe_model(self, request: Request) -> Response:
        running = (dispatcher := self._dispatcher(request)).active or dispatcher.await_worker()
        loaded = running.worker.loaded
        platform = {"onnxruntime": "onnx_onnxv1"}.get(runtime := loaded.execution.runtime, runtime)
        about = {
            "name": dispatcher.name,
            "versions": [running.installed.version],
            "platform": platform,
        }
        return json_reply(about | msgspec.json.decode(loaded.contract.signature))

    async def _infer(self, request: Request) -> Response:
        with self._admission.receiving(request.path_params["name"]) as call:
            name, length = self._dispatcher(request).name, request.headers.get(_HEADER_LENGTH)
            if length is not None and not (length.isdecimal() and len(length) < 10):
                raise InputError(f"{_HEADER_LENGTH} must be a number of bytes.")
            call.version = request.path_params.get("version")
            question = Infer(int(length) if length else None, name)
            reply = await self._admission.ask(name, call, request, question)
            _check_version(request, reply.installed.version)  # A switch may have come between.
        if reply.answer.header_length is None:
            return Response(reply.body, media_type="application/json")
        headers = {_HEADER_LENGTH: str(reply.answer.header_length)}
        return Response(reply.body, headers=headers, media_type="application/octet-stream")

    def _dispatcher(self, request: Request) -> Dispatcher:
        dispatcher = self._dispatchers.serving(request.path_params["name"])
        active = dispatcher.active
        installed = (
            active.installed if active else self._dispatchers.records[dispatcher.name].current
        )
        assert installed is not None
        _check_version(request, installed.version)
        return dispatcher


def _check_version(request: Request, serving: str) -> None:
    if request.path_params.get("version", serving) != serving:
        raise UnknownModelError(f"This device serves version {serving} only.")


def _describe_server(_: Request) -> Response:
    about = {"name": "edgefleet", "version": version("edgefleet")}
    return json_reply({**about, "extensions": ["binary_tensor_data"]})


async def _live(_: Request) -> Response:
    return json_reply({"live": True})


def json_reply(document: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(document), status, _HEADERS.get(status), "application/json")
