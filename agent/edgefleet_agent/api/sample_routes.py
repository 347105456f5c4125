"""The routes by which an application tells the truth, flags an input, and sees what is kept."""

import mimetypes
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from edgefleet_agent.api.admission import Upload
from edgefleet_agent.api.routes import DeviceView, json_reply
from edgefleet_agent.samples.files import NotKeptError
from edgefleet_agent.samples.store import About, NoRoomError
from edgefleet_agent.serving.call import sample_id
from edgefleet_common.errors import InputError
from edgefleet_ota.formats import Count
from edgefleet_ota.messages import Printable, Word

T = TypeVar("T")

MAX_TRUTH_BYTES = 2**20
MAX_LISTED = 200  # In one reply.
RIGHT = 0.999


class _Flag(msgspec.Struct):
    id: Word


class _Truth(_Flag):
    label: Any = msgspec.UNSET  # Two names for one thing, of which each reads well for some tasks.
    truth: Any = msgspec.UNSET
    by: Printable = "application"


class _Page(msgspec.Struct, forbid_unknown_fields=True):
    after: Count = 0
    limit: Annotated[int, msgspec.Meta(ge=1, le=MAX_LISTED)] = MAX_LISTED


class SampleRoutes:
    def __init__(self, device: DeviceView, check_host: Callable[[Request], None]) -> None:
        self._device, self._store, self._check_host = device, device.samples.store, check_host
        self.routes = [
            Route("/v1/models/{name}/labels", self._label, methods=["POST"]),
            Route("/v1/models/{name}/flags", self._flag, methods=["POST"]),
            Route("/v1/models/{name}/samples", self._list),
            Route("/v1/models/{name}/samples", self._delete, methods=["DELETE"]),
            Route("/v1/models/{name}/samples/{id}", self._file),
            Route("/v1/models/{name}/samples/{id}", self._delete, methods=["DELETE"]),
        ]

    async def _label(self, request: Request) -> Response:
        device, name = self._device, request.path_params["name"]
        dispatcher = device.dispatchers.serving(name)
        usage = 'Send {"id": ..., "label": ...} or {"id": ..., "truth": [...]}'
        posted = await _body(request, _Truth, usage)
        if (posted.label is msgspec.UNSET) == (posted.truth is msgspec.UNSET):
            raise InputError(f"{usage}.")
        given = posted.truth if posted.label is msgspec.UNSET else posted.label
        if given is None:  # More often a program's slip than an empty scene.
            raise InputError('The truth cannot be null. For an empty scene, send "truth": [].')
        active, held = dispatcher.active, device.dispatchers.records[name].held
        is_one_class = bool(active and active.worker.loaded.is_one_class)
        told = await run_in_threadpool(
            device.labels.post,
            name,
            held,
            posted.id,
            given,
            posted.by[:64],
            is_one_class=is_one_class,
        )
        if is_one_class:
            dispatcher.recent.add_true_label(posted.id, told.truth[0].label)
        share = told.rightness
        reply: dict[str, object] = {"correct": None if share is None else share >= RIGHT}
        if not is_one_class:
            reply["score"] = share and round(share, 4)
        if told.is_kept or name in device.samples.statuses():
            reply["kept"] = told.is_kept
        return json_reply(reply)

    async def _flag(self, request: Request) -> Response:
        self._device.dispatchers.serving(name := request.path_params["name"])
        flag = await _body(request, _Flag, 'Send {"id": ...}, with the id of a prediction')
        try:
            await run_in_threadpool(self._device.samples.collector.keep, name, sample_id(flag.id))
        except (NotKeptError, NoRoomError) as error:
            return json_reply({"kept": False, "reason": str(error)})
        return json_reply({"kept": True})

    def _list(self, request: Request) -> Response:
        self._check_host(request)
        try:
            asked = msgspec.convert(dict(request.query_params), _Page, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"Ask for ?after=NUMBER, and perhaps &limit=: {error}.") from error
        page = self._store.page(request.path_params["name"], asked.after, asked.limit)
        return json_reply([_listed(*it) for it in page])

    def _file(self, request: Request) -> Response:
        self._check_host(request)
        kept = self._store.get(request.path_params["name"], sample_id(request.path_params["id"]))
        if kept is None:
            raise HTTPException(404, "There is no such sample.")
        kind = mimetypes.types_map.get(kept.about.sample.suffix, "application/octet-stream")
        headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
        return Response(kept.data, headers=headers, media_type=kind)

    def _delete(self, request: Request) -> Response:
        self._check_host(request)
        name = request.path_params.get("id")
        count = self._store.delete(request.path_params["name"], name and sample_id(name))
        if name and not count:
            raise HTTPException(404, "There is no such sample.")
        return json_reply({"deleted": count})


async def _body(request: Request, kind: type[T], usage: str) -> T:
    try:
        return msgspec.json.decode(await Upload(request, MAX_TRUTH_BYTES).read(), type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{usage}: {error}.") from error


def _listed(number: int, about: About) -> dict[str, object]:
    shown = ("id", "version", "rule", "camera", "predictions", "other", "truth", "labelled_by")
    fields = {name: getattr(about.sample, name) for name in shown}
    return {"number": number, "time": round(about.taken.clock, 3), **fields}
