"""The routes of the Open Inference Protocol. Workers read and write its bodies."""

from importlib.metadata import version

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from edgefleet_agent.api.admission import Admission
from edgefleet_agent.api.replies import json_reply
from edgefleet_agent.serving.station import Station
from edgefleet_agent.serving.stations import Stations, UnknownModelError
from edgefleet_agent.serving.wire import Infer
from edgefleet_common.errors import InputError

_HEADER_LENGTH = "Inference-Header-Content-Length"


class Routes:
    def __init__(self, stations: Stations, admission: Admission) -> None:
        self._stations, self._admission = stations, admission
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
        installed = [name for name, it in self._stations.records.items() if it.current]
        ready = all(self._stations.serving(name).is_ready for name in installed)
        return json_reply({"live": True, "ready": ready}, 200 if ready else 503)

    async def _model_ready(self, request: Request) -> Response:
        station = self._station(request)
        document = {"name": station.name, "ready": station.is_ready}
        return json_reply(document, 200 if document["ready"] else 503)

    def _describe_model(self, request: Request) -> Response:
        running = (station := self._station(request)).active or station.await_worker()
        loaded = running.worker.loaded
        platform = {"onnxruntime": "onnx_onnxv1"}.get(runtime := loaded.execution.runtime, runtime)
        about = {
            "name": station.name,
            "versions": [running.installed.version],
            "platform": platform,
        }
        return json_reply(about | msgspec.json.decode(loaded.signature))

    async def _infer(self, request: Request) -> Response:
        with self._admission.receiving(request.path_params["name"]) as call:
            name, length = self._station(request).name, request.headers.get(_HEADER_LENGTH)
            if length is not None and not (length.isdecimal() and len(length) < 10):
                raise InputError(f"{_HEADER_LENGTH} must be a number of bytes.")
            question = Infer(int(length) if length else None, name)
            reply = await self._admission.ask(name, call, request, question)
            _check_version(request, reply.installed.version)  # A switch may have come between.
        if reply.answer.header_length is None:
            return Response(reply.body, media_type="application/json")
        headers = {_HEADER_LENGTH: str(reply.answer.header_length)}
        return Response(reply.body, headers=headers, media_type="application/octet-stream")

    def _station(self, request: Request) -> Station:
        station = self._stations.serving(request.path_params["name"])
        active = station.active
        installed = active.installed if active else self._stations.records[station.name].current
        assert installed is not None
        _check_version(request, installed.version)
        return station


def _check_version(request: Request, serving: str) -> None:
    if request.path_params.get("version", serving) != serving:
        raise UnknownModelError(f"This device serves version {serving} only.")


def _describe_server(_: Request) -> Response:
    about = {"name": "edgefleet", "version": version("edgefleet")}
    return json_reply({**about, "extensions": ["binary_tensor_data"]})


async def _live(_: Request) -> Response:
    return json_reply({"live": True})
