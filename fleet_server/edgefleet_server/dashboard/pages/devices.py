"""The list of devices, what can be done to many at once, and adding one."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Response
from pydantic import Field

from edgefleet_common.errors import InputError
from edgefleet_common.units import as_cell
from edgefleet_server.api import joining
from edgefleet_server.api.common import Body, Ctx, Word
from edgefleet_server.dashboard import paging
from edgefleet_server.dashboard.formatting import counted
from edgefleet_server.dashboard.forms import Done, checked
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.devices import connections, inventory, labels
from edgefleet_server.devices.labels import typed_pairs
from edgefleet_server.errors import ConflictError
from edgefleet_server.fleet import Work
from edgefleet_server.installer.wheels import Wheels
from edgefleet_server.operations import device_changes
from edgefleet_server.queries import counts, device_search
from edgefleet_server.queries.device_search import Search

router = APIRouter()

Searched = Annotated[Search, Depends()]
_ROWS_AT_ONCE = 500
_COLUMNS = "name id connection approved last_seen model running wanted target update pinned labels"
# For each action: its past tense, and why a device may not need it.
_ACTIONS = {
    "label": ("Labelled", "had those labels already"),
    "approve": ("Approved", "needed no approval"),
    "pin": ("Pinned", "had that pin already"),
    "unpin": ("Unpinned", "had no such pin"),
    "revoke": ("Revoked", "had been revoked already"),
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
    has_agent: bool = False


@router.get("/devices")
def list_devices(ctx: Ctx, search: Searched, page: paging.PageNumber = 1) -> Response:
    with ctx.fleet.read() as work:
        listing = paging.of_results(device_search.matching(work, search), page)
        rows = device_search.load(work, listing.items, *connections.COLUMNS)
        shown, logs = [device for device, _ in rows], connections.logs_of(work, listing.items)
        return render(
            ctx.request,
            "devices",
            work,
            search=search,
            listing=listing,
            matching=device_search.fingerprint(work, search),
            rows=rows,
            absences={it.id: connections.absence(work, it, logs.get(it.id)) for it in shown},
            group_labels=device_search.labels_for_a_group(work, search, shown),
            connection_of=device_search.connection_of,
            version_counts=counts.versions_in_use(work),
            groups=labels.group_names(work),
            server=ctx.settings,
            has_installer=Wheels(ctx.fleet.folder).has_agent(),
        )


@router.get("/devices.csv")
def export_devices(ctx: Ctx, search: Searched) -> Response:
    """Exports the list as CSV, with a row for each model on each device."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(_COLUMNS.split())
    with ctx.fleet.read() as work:
        ids = device_search.matching(work, search).all()
        for at in range(0, len(ids), _ROWS_AT_ONCE):
            writer.writerows(map(as_cell, row) for row in _rows(work, ids[at : at + _ROWS_AT_ONCE]))
    headers = {"Content-Disposition": 'attachment; filename="devices.csv"'}
    return Response(text.getvalue().encode("utf-8-sig"), media_type="text/csv", headers=headers)


@router.post("/devices")
def change_devices(ctx: Ctx, search: Searched, body: Bulk) -> Done:
    with ctx.fleet.read() as work:
        ids = _chosen(work, search, body)
        altered = device_changes.check(work, change := _change(body, ids), ids)
        revoked = inventory.count_revoked(work, ids)
    try:
        changed = device_changes.carry_out(ctx.fleet, ctx.caller.name, change, altered)
    finally:
        if body.action == "revoke":
            ctx.apply_trust()
    past, why_not = _ACTIONS[body.action]
    left = Counter({why_not: len(ids) - changed - revoked})
    left[_ACTIONS["revoke"][1]] += revoked
    said = f"{past} {counted(changed, 'device')}." if changed else "Nothing changed."
    return Done(message=said + "".join(f" {n:,} {why}." for why, n in left.items() if n))


@router.post("/join-tokens")
def create_join_token(ctx: Ctx, form: Joining) -> Done:
    fields = form.model_dump(exclude={"has_agent"}) | {"labels": typed_pairs(form.labels)}
    made = joining.create_join_token(ctx, checked(joining.TokenRequest, **fields))
    if made.installer and not form.has_agent:
        line, how = made.installer, ". It installs the agent, enrols it and starts it."
    else:
        line = f"edgefleet-agent enroll {made.token} && edgefleet-agent run"
        how = ", where the agent is installed."
    where = "on the server's own machine" if made.local_only else "on each device"
    then = "The device then appears in the list. The token is not shown again."
    return Done(reveal=line, note=f"Run this {where}{how} {then}")


def _chosen(work: Work, search: Search, body: Bulk) -> Sequence[str]:
    if body.matching is None:
        ids: Sequence[str] = list({inventory.find_device(work, it).id: it for it in body.ids})
    elif device_search.fingerprint(work, search) == body.matching:
        ids = device_search.matching(work, search).all()
    else:
        raise ConflictError("Other devices match now. Look again; nothing was changed.")
    if not ids:
        raise InputError("Select at least one device.")
    return ids


def _change(body: Bulk, ids: Sequence[str]) -> device_changes.Change:
    if body.action == "label":
        if not (changes := typed_pairs(body.labels)):
            raise InputError("Give at least one label, as site=north.")
        return device_changes.Label(dict.fromkeys(ids, changes))
    if body.action in ("approve", "revoke"):
        return device_changes.Approve() if body.action == "approve" else device_changes.Revoke()
    if not body.model:
        raise InputError("Choose a model.")
    return (
        device_changes.Pin(body.model) if body.action == "pin" else device_changes.Unpin(body.model)
    )


def _rows(work: Work, ids: Sequence[str]) -> Iterator[list[object]]:
    for device, device_versions in device_search.load(work, ids):
        seen = device.last_seen and datetime.fromtimestamp(device.last_seen, timezone.utc)
        own = [device.name, device.id, device_search.connection_of(device, work.now)]
        own += [device.approved, seen and seen.isoformat(timespec="seconds")]
        tags = ", ".join(map("=".join, device.labels.items()))
        for it in device_versions:
            pinned = it.model in device.pins
            yield [*own, it.model, it.version, it.wanted, it.target, it.state, pinned, tags]
        for model in (idle := set(device.pins) - {it.model for it in device_versions}):
            yield [*own, model, *[None] * 4, True, tags]
        if not device_versions and not idle:
            yield [*own, *[None] * 6, tags]
