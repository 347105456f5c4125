"""The local HTTP API, for applications on the device."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from agent.serving.station import NotServingError, Station
from device_targets.errors import EdgefleetError, InputError, TooLargeError
from device_targets.preprocess.files import MAX_FILE_BYTES
from ota.messages import ModelStatus

MAX_WAITING = 128
THREADS = 16


class BusyError(NotServingError):
    code = "busy"


class UnknownModelError(EdgefleetError):
    code = "unknown_model"


_STATUSES = {TooLargeError: 413, InputError: 400, UnknownModelError: 404, NotServingError: 503}


class LocalApi:
    def __init__(
        self,
        station: Callable[[str], Station | None],
        statuses: Callable[[], dict[str, ModelStatus]],
    ) -> None:
        self._station = station
        self._statuses = statuses
        self._threads = ThreadPoolExecutor(THREADS, "request")
        self._waiting = 0
        self.app = Starlette(
            routes=[
                Route("/v1/models/{name}/predict", self._predict, methods=["POST"]),
                Route("/v1/models", self._models),
            ],
            exception_handlers={
                EdgefleetError: _explain,
                HTTPException: _explain,
                ClientDisconnect: lambda *_: Response(status_code=400),
            },
        )

    async def _models(self, _: Request) -> Response:
        return _json(self._statuses())

    async def _predict(self, request: Request) -> Response:
        name = request.path_params["name"]
        if (station := self._station(name)) is None:
            raise UnknownModelError(f"This device has no model {name!r}. See /v1/models.")
        if self._waiting >= MAX_WAITING:
            raise BusyError(f"{MAX_WAITING} requests are already waiting. Try again shortly.")
        self._waiting += 1
        try:
            data = await _body(request)
            loop = asyncio.get_running_loop()
            installed, predictions = await loop.run_in_executor(
                self._threads, station.predict, data
            )
        finally:
            self._waiting -= 1
        return _json(
            {"model": name, "version": installed.version, "predictions": msgspec.Raw(predictions)}
        )


async def _body(request: Request) -> bytes:
    too_large = TooLargeError(f"The request is past the limit of {MAX_FILE_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_FILE_BYTES:
        raise too_large
    pieces, size = [], 0
    async for piece in request.stream():
        pieces.append(piece)
        if (size := size + len(piece)) > MAX_FILE_BYTES:
            raise too_large
    if not size:
        raise InputError("The body is empty. Send the file itself: curl --data-binary @photo.jpg")
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InputError("Send the file itself, not a form: curl --data-binary @photo.jpg")
    return b"".join(pieces)


def _explain(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json({"error": {"code": "http", "message": error.detail}}, error.status_code)
    assert isinstance(error, EdgefleetError)
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500)
    return _json({"error": {"code": error.code, "message": str(error)}}, status)


def _json(document: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(document), status, media_type="application/json")
