"""Routes for devices' settings."""

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field

from edgefleet_server.api.common import Body, Ctx, Paged, RowId, require_samples
from edgefleet_server.api.devices import changing
from edgefleet_server.device_settings import changes, documents, edits
from edgefleet_server.devices import inventory
from edgefleet_server.domain.layers import Scope
from edgefleet_server.fleet import Work
from edgefleet_server.operations.capture import check_windows, may_start_capture
from edgefleet_server.queries import settings_views
from edgefleet_server.queries.settings_views import (
    ChangeView,
    DeviceSettingsView,
    DifferenceView,
    LayerView,
)

router = APIRouter(tags=["settings"])


class Chosen(Body):
    """One device, or those that match. With nothing, the whole fleet."""

    device: str | None = Field(default=None, min_length=1)
    group: str | None = Field(default=None, min_length=1)
    select: dict[str, str] = Field(default={}, max_length=32)

    def scope(self, work: Work) -> Scope:
        return inventory.scope_of(work, self.device, self.group, self.select)


class SettingsEdit(Chosen):
    values: dict[str, Any] = Field(
        default={}, max_length=changes.MAX_KEYS, description="By dotted key."
    )
    unset: list[str] = Field(default=[], max_length=changes.MAX_KEYS, description="Keys or tables.")
    from_file: bool = Field(default=False, description="Also unset what only an earlier file had.")
    dry_run: bool = False


class Proposed(BaseModel):
    scope: str
    differences: list[DifferenceView]
    devices: int = Field(description="How many it alters.")
    holding: int = Field(description="How many hold some of its keys in their own file.")
    change: ChangeView | None = Field(description="Null for a dry run, or if nothing differs.")
    under_way: int | None = Field(description="An earlier change for them that has not ended.")


@router.get("/settings")
def list_settings(ctx: Ctx, page: Paged) -> list[LayerView]:
    """Lists what is set for the fleet, for each group or selection, and for single devices."""
    with ctx.fleet.read() as work:
        return list(page.of(settings_views.layer_views(work)))


@router.post("/settings/changes")
def change_settings(ctx: Ctx, body: SettingsEdit) -> Proposed:
    """Checks a change against every device that it is for, and then sends it out in waves."""
    with ctx.fleet.read() as work:
        scope = body.scope(work)
        proposal = changes.propose(work, scope, body.values, body.unset, from_file=body.from_file)
        check_windows(proposal.edit.given)
        words, made = settings_views.in_words(work, scope), None
        under_way = edits.under_way(work).get(scope)
    if may_start_capture(proposal.edit.given, proposal.edit.removed):
        require_samples(ctx.request)
    if (proposal.differences or proposal.devices) and not body.dry_run:
        with ctx.write(device=scope.device or None) as work:
            change = changes.record(work, ctx.caller.name, proposal)
            keys = ", ".join(it.key for it in proposal.differences) or "the settings"
            work.subject = f"{change.id} {keys} for {words}"
            made = settings_views.change_view(work, change)
    return Proposed(
        scope=words,
        differences=list(map(settings_views.difference, proposal.differences)),
        devices=proposal.devices,
        holding=proposal.holding,
        change=made,
        under_way=under_way,
    )


@router.get("/settings/changes")
def list_settings_changes(ctx: Ctx, page: Paged) -> list[ChangeView]:
    with ctx.fleet.read() as work:
        return [
            settings_views.change_view(work, it)
            for it in page.rows(settings_views.all_changes(work))
        ]


@router.get("/settings/changes/{number}")
def show_settings_change(ctx: Ctx, number: RowId) -> ChangeView:
    with ctx.fleet.read() as work:
        return settings_views.change_view(work, changes.find(work, number))


@router.post("/settings/changes/{number}/rollback")
def roll_back_settings(ctx: Ctx, number: RowId) -> ChangeView:
    """Takes one change back from every device at once. Later changes stay."""
    with ctx.write() as work:
        change = changes.find(work, number)
        if may_start_capture({}, (*change.given, *change.removed)):
            require_samples(ctx.request)
        changes.roll_back(change, f"{ctx.caller.name} rolled it back.")
        return settings_views.change_view(work, change)


@router.get("/devices/{name}/settings")
def show_device_settings(ctx: Ctx, name: str) -> DeviceSettingsView:
    with ctx.fleet.read() as work:
        return settings_views.of_device(work, inventory.find_device(work, name))


@router.post("/devices/{name}/settings/retry")
def retry_settings(ctx: Ctx, name: str) -> DeviceSettingsView:
    """Sends a device its settings again, and has it try what it went back from."""
    with changing(ctx, name) as (work, device):
        documents.retry(work, device)
        return settings_views.of_device(work, device)
