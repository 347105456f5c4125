"""The page that asks a device for its log or its diagnosis, and shows what came back."""

from contextlib import suppress

from fastapi import APIRouter, Response

from edgefleet_ota.commands import Action
from edgefleet_server.api import commands
from edgefleet_server.api.common import OPERATOR, Ctx
from edgefleet_server.commands import queue, uploads
from edgefleet_server.commands.queue import CommandState
from edgefleet_server.dashboard.forms import Done
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.devices import inventory
from edgefleet_server.errors import UnknownError

router = APIRouter(dependencies=OPERATOR)


@router.get("/devices/{name}/log")
def show_log(ctx: Ctx, name: str) -> Response:
    with ctx.fleet.read() as work:
        recent, lines = queue.latest(work, device := inventory.find_device(work, name)), None
        done = (it for it in recent if (it.action, it.state) == (Action.LOGS, CommandState.DONE))
        if shown := next(done, None):
            with suppress(UnknownError):
                lines = uploads.log_lines(ctx.fleet, shown)
        return render(
            ctx.request,
            "device_log",
            work,
            device=device,
            commands=[(it, queue.state_of(it, work.now)) for it in recent],
            shown=shown,
            lines=lines,
        )


@router.post("/devices/{name}/commands/{action}")
def command_device(ctx: Ctx, name: str, action: Action) -> Done:
    commands.command_device(ctx, name, commands.NewCommand(action=action))
    return Done(message="Asked.")
