"""Routes for cameras and their counts."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from edgefleet_common.errors import InputError
from edgefleet_common.units import parse_pairs
from edgefleet_server.api.common import Ctx, Select, Word
from edgefleet_server.devices import inventory
from edgefleet_server.monitoring.rollups import DAY, HOUR, MINUTE
from edgefleet_server.queries import camera_views, count_search
from edgefleet_server.queries.camera_views import CameraView
from edgefleet_server.queries.count_search import CountFilter, CountView

router = APIRouter(tags=["cameras"])

Moment = Annotated[float | None, Query(ge=0, le=2**35, description="Seconds since 1970.")]
Step = Annotated[int | None, Query(description="Seconds. By default, the finest that is kept.")]
STEPS = (*(it * MINUTE for it in (1, 5, 15, 30)), *(it * HOUR for it in (1, 3, 6, 12)), DAY)


@dataclass(frozen=True)
class Wanted:
    """Which counts. Without `since`, those of the last hour."""

    device: str | None = None
    group: str | None = None
    select: Select = None
    camera: Word | None = None
    rule: Word | None = None
    since: Moment = None
    until: Moment = None
    step: Step = None


@router.get("/devices/{name}/cameras")
def list_cameras(ctx: Ctx, name: str) -> list[CameraView]:
    with ctx.fleet.read() as work:
        return camera_views.of_device(work, inventory.find_device(work, name))


@router.get("/counts")
def list_counts(ctx: Ctx, wanted: Annotated[Wanted, Depends()]) -> list[CountView]:
    """Lists each rule's counts, oldest first. A step in which nothing was watched has no row."""
    if wanted.step not in (None, *STEPS):
        raise InputError("A step is 1, 5, 15 or 30 minutes, or 1, 3, 6, 12 or 24 hours.")
    with ctx.fleet.read() as work:
        until = work.now if wanted.until is None else wanted.until
        if (since := until - HOUR if wanted.since is None else wanted.since) > until:
            raise InputError("The period ends before it begins. Give an earlier `since`.")
        labels = parse_pairs(wanted.select or [])
        if wanted.device and not (wanted.group or labels):
            devices = [inventory.find_even_if_revoked(work, wanted.device).id]
        else:
            scope = inventory.scope_of(work, wanted.device, wanted.group, labels)
            devices = inventory.ids_in(work, scope)
        chosen = CountFilter(since, until, wanted.step, wanted.camera, wanted.rule)
        return count_search.matching(work, devices, chosen)


@router.get("/counts.csv", response_class=Response)
def export_counts(ctx: Ctx, wanted: Annotated[Wanted, Depends()]) -> Response:
    """The same rows as CSV, with times in UTC."""
    headers = {"Content-Disposition": 'attachment; filename="counts.csv"'}
    text = count_search.as_csv(list_counts(ctx, wanted))
    return Response(text, headers=headers, media_type="text/csv")
