"""A device's cameras: their part of its page, and the page on which lines and zones are drawn."""

from collections.abc import Sequence
from typing import NamedTuple

from fastapi import APIRouter, Response

from edgefleet_server.api.common import OPERATOR, Ctx
from edgefleet_server.dashboard import count_charts
from edgefleet_server.dashboard.charts import Chart
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.devices import inventory
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring.series import Frame
from edgefleet_server.queries import camera_views
from edgefleet_server.queries.camera_views import CameraView
from edgefleet_server.store.tables.devices import Device

router = APIRouter(dependencies=OPERATOR)

MAX_CHARTS = 24  # A device with more rules has one camera charted at a time.


class Panel(NamedTuple):
    camera: CameraView
    charts: Sequence[Chart] | None
    frame: Frame


def panels(work: Work, device: Device, frame: Frame, chosen: str) -> list[Panel]:
    views = camera_views.of_device(work, device)
    are_few = sum(len(it.rules) for it in views) <= MAX_CHARTS
    charted = views if are_few else [it for it in views if it.name == chosen] or views[:1]
    return [
        Panel(
            it, count_charts.of_camera(work, device.id, it, frame) if it in charted else None, frame
        )
        for it in views
    ]


@router.get("/devices/{name}/cameras/{camera}")
def draw_rules(ctx: Ctx, name: str, camera: str) -> Response:
    with ctx.fleet.read() as work:
        device = inventory.find_device(work, name)
        return render(
            ctx.request,
            "camera",
            work,
            device=device,
            online=inventory.is_online(device, work.now),
            camera=camera_views.find(work, device, camera),
            rules=[it.model_dump() for it in camera_views.drawn_rules(work, device, camera)],
        )
