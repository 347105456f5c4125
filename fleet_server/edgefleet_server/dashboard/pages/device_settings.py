"""The page of devices' settings: what is set for whom, and the history of changes."""

from typing import Any

from fastapi import APIRouter, Response

from edgefleet_common.errors import InputError
from edgefleet_common.toml import parse_toml
from edgefleet_ota.settings.keys import flatten
from edgefleet_server.api import device_settings
from edgefleet_server.api.common import Body, Ctx
from edgefleet_server.dashboard import paging
from edgefleet_server.dashboard.formatting import counted
from edgefleet_server.dashboard.forms import Done, checked
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.devices import labels
from edgefleet_server.queries import settings_views

router = APIRouter()

MAX_LAYERS = 50


class Edit(Body):
    device: str | None = None
    group: str | None = None
    select: str = ""
    values: str = ""  # As TOML.
    unset: str = ""  # One key a line.


@router.get("/device-settings")
def show_settings(ctx: Ctx, page: paging.PageNumber = 1) -> Response:
    with ctx.fleet.read() as work:
        listing = paging.of_results(settings_views.all_changes(work), page)
        layers = settings_views.layer_views(work)
        return render(
            ctx.request,
            "device_settings",
            work,
            layers=layers[:MAX_LAYERS],
            more=len(layers[MAX_LAYERS:]),
            listing=listing,
            changes=[settings_views.change_view(work, it) for it in listing.items],
            groups=labels.group_names(work),
        )


@router.post("/device-settings")
def change_settings(ctx: Ctx, form: Edit) -> Done:
    return send(
        ctx,
        device=form.device,
        group=form.group,
        select=labels.typed_pairs(form.select),
        values=flatten(parse_toml(form.values, "What is to be set")),
        unset=[it.strip() for it in form.unset.splitlines() if it.strip()],
    )


def send(ctx: Ctx, **fields: Any) -> Done:
    """Makes a change of settings, and says where it goes."""
    edit = checked(device_settings.SettingsEdit, **fields)
    if not (edit.values or edit.unset):
        raise InputError("Give a value to set, or a key to unset.")
    ctx.request.scope["path_params"] = {}  # The audit log would take them for the subject.
    if (made := device_settings.change_settings(ctx, edit)).change is None:
        return Done(message="Nothing was changed.")
    held = f" {counted(made.holding, 'device')} will keep their own." * bool(made.holding)
    return Done(message=f"Change {made.change.id} goes to {counted(made.devices, 'device')}.{held}")
