"""Routes for commands to a device, and for taking a model off devices."""

from typing import Annotated

from fastapi import APIRouter, Path, Response
from pydantic import BaseModel, Field

from edgefleet_ota.commands import MAX_LINES, Action, LogQuery
from edgefleet_server.api.common import OPERATOR, Body, Ctx, RowId, Word
from edgefleet_server.api.device_settings import Chosen
from edgefleet_server.commands import queue, uploads
from edgefleet_server.commands.queue import CommandState
from edgefleet_server.devices import inventory
from edgefleet_server.fleet import Work
from edgefleet_server.governance import audit
from edgefleet_server.queries import camera_views, settings_views
from edgefleet_server.rollouts import removals, sweeps
from edgefleet_server.store.tables.remote import DeviceCommand, Removal

router = APIRouter(tags=["devices"])

Number = Annotated[int, Path(ge=0, le=2**53)]
_DIAGNOSIS = "diagnosis.zip", "application/zip"


class NewCommand(Body):
    action: Action
    expires_in_seconds: float = Field(default=120, ge=1, le=3600)
    lines: int = Field(default=LogQuery().lines, ge=1, le=MAX_LINES, description="Of the log.")
    since_seconds: float | None = Field(default=None, ge=0, le=10**9)
    after: int | None = Field(default=None, ge=0, le=2**57, description="A line's `at`, to follow.")
    camera: str = Field(default="", max_length=64, description="For a snapshot.")


class LineView(BaseModel):
    at: int = Field(description="Microseconds since 1970, by the device's clock.")
    level: str
    text: str


class CommandView(BaseModel):
    number: int
    action: str
    state: str = Field(description="waiting, done, failed or expired")
    reason: str
    lines: list[LineView] | None = Field(default=None, description="Of a log, once it is done.")


class RemovalView(BaseModel):
    id: int
    model: str
    scope: str
    settled: bool = Field(description="No device that is online is still awaited.")
    online: int = Field(description="This and the next two count the devices that still have it.")
    offline: int
    too_old: int = Field(description="Their agents must be updated first.")


@router.post("/devices/{name}/commands")
def command_device(ctx: Ctx, name: str, body: NewCommand) -> CommandView:
    """Asks a device for its log, its diagnosis or a snapshot, or has its agent restart."""
    query, who = LogQuery(body.lines, body.since_seconds, body.after), ctx.caller.name
    with ctx.fleet.write() as work:
        device = inventory.find_device(work, name)
        camera = body.camera if body.action is Action.SNAPSHOT else ""
        if body.action is Action.SNAPSHOT:
            camera_views.find(work, device, camera)
        if body.action is not Action.LOGS or not queue.continues_a_reading(
            work, device, who, query
        ):
            subject = f"{device.name} {camera}".strip()
            audit.record(work, who, f"command_{body.action.value}", subject, device.id)
        return _view(
            work, queue.add(work, device, who, body.action, query, body.expires_in_seconds, camera)
        )


@router.get("/devices/{name}/commands/{number}", dependencies=OPERATOR)
def show_command(ctx: Ctx, name: str, number: Number) -> CommandView:
    with ctx.fleet.read() as work:
        view = _view(work, command := queue.find(work, inventory.find_device(work, name), number))
    if (view.action, view.state) == (Action.LOGS, CommandState.DONE):
        lines = uploads.log_lines(ctx.fleet, command)
        view.lines = [LineView(at=it.at, level=it.level, text=it.text) for it in lines]
    return view


@router.get(
    "/devices/{name}/commands/{number}/file", dependencies=OPERATOR, response_class=Response
)
def download_result(ctx: Ctx, name: str, number: Number) -> Response:
    """The ZIP file of a diagnosis, or the JPEG file of a snapshot."""
    with ctx.fleet.read() as work:
        command = queue.find(work, device := inventory.find_device(work, name), number)
    is_picture = command.action == Action.SNAPSHOT
    ending, kind = (f"{command.camera}.jpg", "image/jpeg") if is_picture else _DIAGNOSIS
    headers = {"Content-Disposition": f'attachment; filename="{device.name}-{ending}"'}
    headers |= {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(uploads.result(ctx.fleet, command), headers=headers, media_type=kind)


@router.post("/models/{model}/removals")
def remove_model(ctx: Ctx, model: Word, body: Chosen) -> RemovalView:
    """Takes a model off devices, and keeps it from later ones, until a new rollout."""
    with ctx.fleet.read() as work:
        words = settings_views.in_words(work, scope := body.scope(work))
    with ctx.write(f"from {words}", scope.device or None) as work:
        removal = removals.record(work, model, scope)
        sweeps.begin(work, model)
        return _removal_view(work, removal)


@router.get("/removals/{number}")
def show_removal(ctx: Ctx, number: RowId) -> RemovalView:
    with ctx.fleet.read() as work:
        return _removal_view(work, removals.find(work, number))


def _view(work: Work, command: DeviceCommand) -> CommandView:
    state = queue.state_of(command, work.now)
    return CommandView(
        number=command.number, action=command.action, state=state, reason=command.reason
    )


def _removal_view(work: Work, removal: Removal) -> RemovalView:
    left = removals.remaining(work, removal)
    return RemovalView(
        id=removal.id,
        model=removal.model,
        scope=settings_views.in_words(work, removal.scope),
        settled=not left["online"] and removal.model not in sweeps.under_way(work),
        online=left["online"],
        offline=left["offline"],
        too_old=left["too_old"],
    )
