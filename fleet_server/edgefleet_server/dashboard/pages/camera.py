"""A device's cameras: their part of its page, and the page on which lines and zones are drawn."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastapi import APIRouter, Response

from edgefleet_ota.settings.keys import Value, key_of, path_of
from edgefleet_server.api.common import OPERATOR, Ctx
from edgefleet_server.dashboard import count_charts
from edgefleet_server.dashboard.charts import Chart
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.devices import inventory
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring.series import Frame
from edgefleet_server.queries import camera_views
from edgefleet_server.queries.camera_views import CameraView
from edgefleet_server.queries.settings_views import DeviceSettingsView
from edgefleet_server.store.tables.devices import Device

router = APIRouter(dependencies=OPERATOR)

MAX_CHARTS = 24  # A device with more rules has one camera charted at a time.


class Panel(NamedTuple):
    camera: CameraView
    charts: Sequence[Chart] | None
    frame: Frame
    values: Mapping[str, Value]  # In force, by the key under the camera's name.
    is_own: bool  # Only this device's own settings name it, so it can be removed here.


def panels(
    work: Work, device: Device, settings: DeviceSettingsView, frame: Frame, chosen: str
) -> list[Panel]:
    views = camera_views.of_device(work, device)
    own = camera_views.own_cameras(work, device) if views else set()
    are_few = sum(len(it.rules) for it in views) <= MAX_CHARTS
    charted = views if are_few else [it for it in views if it.name == chosen] or views[:1]
    found = []
    for view in views:
        charts = count_charts.of_camera(work, device.id, view, frame) if view in charted else None
        paths = ((path_of(key), it.value) for key, it in settings.values.items())
        values = {key_of(path[2:]): it for path, it in paths if path[:2] == ("cameras", view.name)}
        found.append(Panel(view, charts, frame, values, view.name in own))
    return found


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
