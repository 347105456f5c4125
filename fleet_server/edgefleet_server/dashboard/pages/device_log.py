"""The page that asks a device for its log or its diagnosis, and shows what came back."""

from fastapi import APIRouter, Response

from edgefleet_ota.commands import Action, LogQuery
from edgefleet_ota.formats import REMOTE
from edgefleet_server.api import commands
from edgefleet_server.api.common import OPERATOR, Ctx
from edgefleet_server.commands import queue, uploads
from edgefleet_server.commands.queue import CommandState
from edgefleet_server.dashboard.forms import Done
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.devices import inventory
from edgefleet_server.errors import ConflictError, UnknownError

router = APIRouter(dependencies=OPERATOR)

COMMANDS = 6


@router.get("/devices/{name}/log")
def show_log(ctx: Ctx, name: str) -> Response:
    with ctx.fleet.read() as work:
        device, lines, problem = inventory.find_device(work, name), None, ""
        recent = queue.latest_asked(work, device, COMMANDS)
        done = (it for it in recent if (it.action, it.state) == (Action.LOGS, CommandState.DONE))
        if shown := next((it for it in done if it.query == LogQuery()), None):  # Not an extract.
            try:
                lines = uploads.log_lines(ctx.fleet, shown)
            except UnknownError:
                problem = "The server keeps a log for an hour. Fetch it again."
            except ConflictError as error:
                problem = str(error)
        return render(
            ctx.request,
            "device_log",
            work,
            device=device,
            is_online=inventory.is_online(device, work.now),
            is_too_old=REMOTE not in device.hello.features,
            commands=[
                (it, queue.state_of(it, work.now), uploads.has_result(ctx.fleet, it))
                for it in recent
            ],
            problem=problem,
            shown=shown,
            lines=lines,
        )


@router.post("/devices/{name}/commands/{action}")
def command_device(ctx: Ctx, name: str, action: Action) -> Done:
    commands.command_device(ctx, name, commands.NewCommand(action=action))
    return Done(message="Asked.")
