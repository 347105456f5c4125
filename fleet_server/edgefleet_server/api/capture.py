"""Routes that start and stop the capture of samples, and show how it fares."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from edgefleet_common.units import parse_pairs
from edgefleet_ota.settings.capture import MAX_LIMIT, MAX_WINDOWS, Capture
from edgefleet_server.api.common import SAMPLES, Call, Ctx, Paged, Select, Word
from edgefleet_server.api.device_settings import Chosen
from edgefleet_server.device_settings.changes import Proposal
from edgefleet_server.devices import inventory
from edgefleet_server.operations import capture
from edgefleet_server.queries import capture_views, settings_views
from edgefleet_server.queries.capture_views import CaptureView, Obstacles
from edgefleet_server.queries.settings_views import ChangeView

router = APIRouter(tags=["samples"])

Size = Annotated[str | None, Field(max_length=32, description="For each rule, as 50M.")]


class Stop(Chosen):
    dry_run: bool = False


class Start(Stop):
    rules: dict[str, Annotated[float, Field(ge=0, le=1)] | None] = Field(
        default={}, max_length=16, description="By name, with a value or null. By default, all."
    )
    limit: int = Field(default=Capture().limit, ge=1, le=MAX_LIMIT, description="For each device.")
    disk: Size = None
    daily: Size = None
    windows: list[str] = Field(default=[], max_length=MAX_WINDOWS, description="When to send.")
    timezone: str = "UTC"
    when_metered: bool = False


class Outcome(Obstacles):
    scope: str
    devices: int
    changes: list[ChangeView] = Field(description="Of the settings. Empty for a dry run.")


@router.post("/models/{model}/capture/start", dependencies=SAMPLES)
def start_capture(ctx: Ctx, model: Word, body: Start) -> Outcome:
    """Replaces what was set for these devices, and has their limits count afresh."""
    wanted = Capture(
        rules=capture.rules_of(body.rules, body.disk, body.daily),
        limit=body.limit,
        windows=tuple(body.windows),
        timezone=body.timezone,
        when_metered=body.when_metered,
    )
    with ctx.fleet.read() as work:
        proposals = capture.propose_start(work, body.scope(work), model, wanted)
    return _carry_out(ctx, model, body, proposals)


@router.post("/models/{model}/capture/stop")
def stop_capture(ctx: Ctx, model: Word, body: Stop) -> Outcome:
    """Stops each of these devices, however it was started. They still send what they have kept."""
    with ctx.fleet.read() as work:
        proposals = capture.propose_stop(work, body.scope(work), model)
    return _carry_out(ctx, model, body, proposals)


@router.get("/models/{model}/capture")
def show_capture(
    ctx: Ctx,
    model: Word,
    page: Paged,
    device: str | None = None,
    group: str | None = None,
    select: Select = None,
) -> list[CaptureView]:
    """Lists the devices that have the model, or were told to capture it."""
    with ctx.fleet.read() as work:
        scope = inventory.scope_of(work, device, group, parse_pairs(select or []))
        ids = page.of(capture_views.concerned(work, model, scope))
        return capture_views.of_model(work, model, ids)


def _carry_out(ctx: Call, model: str, body: Stop, proposals: list[Proposal]) -> Outcome:
    scope, made = proposals[0].edit.scope, []
    with ctx.fleet.read() as work:
        words, devices = settings_views.in_words(work, scope), len(inventory.ids_in(work, scope))
        obstacles = capture_views.obstacles(work, model, scope)
    if not body.dry_run:
        with ctx.write(f"for {words}", scope.device or None) as work:
            at_once = not isinstance(body, Start)
            changes = capture.record(work, ctx.caller.name, proposals, at_once=at_once)
            made = [settings_views.change_view(work, it) for it in changes]
    return Outcome(**obstacles.model_dump(), scope=words, devices=devices, changes=made)
