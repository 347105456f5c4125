"""The list of devices, what can be done to many at once, and adding one."""

import csv
import io
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Response
from pydantic import Field
from sqlmodel import select

from device_targets.errors import InputError
from fleet_server.api import joining
from fleet_server.api.common import Body, Ctx, Word
from fleet_server.dashboard import census, device_search, paging
from fleet_server.dashboard.device_search import Search
from fleet_server.dashboard.figures import counted
from fleet_server.dashboard.forms import Done, checked, typed_pairs
from fleet_server.dashboard.rendering import render
from fleet_server.devices import inventory, labels
from fleet_server.errors import ConflictError
from fleet_server.fleet import Work
from fleet_server.governance import audit
from fleet_server.rollouts import audience, operations
from fleet_server.store.tables.devices import Device, Group
from ota.units import as_cell

router = APIRouter()

Searched = Annotated[Search, Depends()]
_ROWS_AT_ONCE = 500
_COLUMNS = "name id connection approved last_seen model running wanted target update pinned labels"
# For each action: its name in the audit log, as the API has it, and its past tense.
_ACTIONS = {
    "label": ("change_device", "Labelled"),
    "approve": ("approve_device", "Approved"),
    "pin": ("pin_device", "Pinned"),
    "unpin": ("unpin_device", "Unpinned"),
    "revoke": ("revoke_device", "Revoked"),
}


class Bulk(Body):
    action: Literal["label", "approve", "pin", "unpin", "revoke"]
    ids: list[str] = Field(default=[], max_length=paging.ROWS)
    matching: str | None = None  # All that the search finds, if this is still their fingerprint.
    labels: str = ""
    model: Word | None = None


class Joining(Body):
    uses: int = 1
    expires_in_seconds: float = 7 * 86_400
    labels: str = ""
    needs_approval: bool = False


@router.get("/devices")
def list_devices(ctx: Ctx, search: Searched, page: paging.PageNumber = 1) -> Response:
    with ctx.fleet.read() as work:
        listing = paging.of_query(work, device_search.matching(work, search), page)
        return render(
            ctx.request,
            "devices",
            work,
            search=search,
            listing=listing,
            matching=device_search.fingerprint(work, search),
            rows=device_search.load(work, listing.items),
            connection_of=device_search.connection_of,
            census=census.take(work),
            groups=work.db.exec(select(Group.name).order_by(Group.name)).all(),
        )


@router.get("/devices.csv")
def export_devices(ctx: Ctx, search: Searched) -> Response:
    """A row for each model on each device."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(_COLUMNS.split())
    with ctx.fleet.read() as work:
        ids = work.db.exec(device_search.matching(work, search)).all()
        for at in range(0, len(ids), _ROWS_AT_ONCE):
            writer.writerows(map(as_cell, row) for row in _rows(work, ids[at : at + _ROWS_AT_ONCE]))
    headers = {"Content-Disposition": 'attachment; filename="devices.csv"'}
    return Response(text.getvalue().encode("utf-8-sig"), media_type="text/csv", headers=headers)


@router.post("/devices")
def change_devices(ctx: Ctx, search: Searched, body: Bulk) -> Done:
    """All or nothing."""
    (logged, past), changes = _ACTIONS[body.action], typed_pairs(body.labels)
    with ctx.fleet.write() as work:
        devices = _chosen(work, search, body)
        _apply(work, devices, body.action, changes, body.model)
        about = {"label": body.labels, "pin": body.model, "unpin": body.model}.get(body.action)
        for device in devices:
            audit.record(work, ctx.caller.name, logged, f"{device.name} {about or ''}".strip())
    if body.action == "revoke":
        ctx.apply_trust()
    return Done(message=f"{past} {counted(len(devices), 'device')}.")


@router.post("/join-tokens")
def create_join_token(ctx: Ctx, form: Joining) -> Done:
    fields = form.model_dump() | {"labels": typed_pairs(form.labels)}
    made = joining.create_join_token(ctx, checked(joining.TokenRequest, **fields))
    return Done(reveal=f"edgefleet-agent enroll {made.token} && edgefleet-agent run")


def _chosen(work: Work, search: Search, body: Bulk) -> list[Device]:
    ids: Sequence[str] = list(dict.fromkeys(body.ids))
    if body.matching is not None:
        if device_search.fingerprint(work, search) != body.matching:
            raise ConflictError("Other devices match now. Look again; nothing was changed.")
        ids = work.db.exec(device_search.matching(work, search)).all()
    if not ids:
        raise InputError("Select at least one device.")
    return [inventory.find_device(work, it) for it in ids]


def _apply(
    work: Work, devices: Sequence[Device], action: str, changes: dict[str, str], model: str | None
) -> None:
    if action == "label" and not changes:
        raise InputError("Give at least one label, as site=north.")
    if action in ("pin", "unpin") and not model:
        raise InputError("Choose a model.")
    if action == "pin" and model:
        operations.hold(work, devices, model)
    for device in devices:
        if action == "label":
            labels.grant(device, changes)
            audience.catch_up(work, device)
        elif action == "approve":
            audience.approve(work, device)
        elif action == "revoke":
            inventory.revoke(work, device)
        elif action == "unpin" and model in device.pins:
            operations.unpin(work, device, model)


def _rows(work: Work, ids: Sequence[str]) -> Iterator[list[object]]:
    for device, standings in device_search.load(work, ids):
        seen = device.last_seen and datetime.fromtimestamp(device.last_seen, timezone.utc)
        own = [device.name, device.id, device_search.connection_of(device, work.now)]
        own += [device.approved, seen and seen.isoformat(timespec="seconds")]
        tags = ", ".join(map("=".join, device.labels.items()))
        for it in standings:
            pinned = it.model in device.pins
            yield [*own, it.model, it.version, it.wanted, it.target, it.state, pinned, tags]
        for model in (idle := set(device.pins) - {it.model for it in standings}):
            yield [*own, model, *[None] * 4, True, tags]
        if not standings and not idle:
            yield [*own, *[None] * 6, tags]
