"""One device: what it is, what it runs, how that is going, and what has happened to it."""

from collections.abc import Sequence

from fastapi import APIRouter, Response

from edgefleet_common.units import parse_bytes
from edgefleet_ota.manifest import AGENT
from edgefleet_server.api import devices
from edgefleet_server.api.common import Body, Ctx
from edgefleet_server.dashboard import formatting, paging, traffic
from edgefleet_server.dashboard.charts import Chart
from edgefleet_server.dashboard.forms import Done, checked
from edgefleet_server.dashboard.pages import camera as camera_page
from edgefleet_server.dashboard.pages.alerts import kind_of
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.devices import connections, inventory
from edgefleet_server.devices.connections import ConnectionView
from edgefleet_server.devices.labels import typed_pairs
from edgefleet_server.domain import drift
from edgefleet_server.domain.stats import Stats, merged
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring import series
from edgefleet_server.monitoring.series import Frame
from edgefleet_server.queries import (
    alert_search,
    capture_views,
    device_search,
    device_views,
    release_search,
    rollout_search,
    settings_views,
    timing_views,
)
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.telemetry import DeviceEvent

router = APIRouter()

EVENTS, ROLLOUTS = 12, 6


class Edit(Body):
    """The fields of a device that were changed in its form."""

    name: str | None = None
    labels: str = ""  # Whatever is sent back counts as set by an operator.
    cap: str | None = None  # Empty lifts it.


@router.get("/devices/{name}")
def show_device(
    ctx: Ctx,
    name: str,
    period: traffic.Period | None = None,
    model: str = "",
    camera: str = "",
    page: paging.PageNumber = 1,
) -> Response:
    with ctx.fleet.read() as work:
        device = inventory.find_even_if_revoked(work, name)
        log = connections.find_log(work, device)
        ((_, device_versions),) = device_search.load(work, [device.id])
        model = model or next((it.model for it in device_versions if it.model != AGENT), "")
        period = period or traffic.period_for(work.now - device.enrolled)
        frame = traffic.frame_of(period, work.now)
        settings = settings_views.of_device(work, device)
        return render(
            ctx.request,
            "device",
            work,
            device=device,
            connection=device_search.connection_of(device, work.now),
            protection=device_views.protection(device),
            device_versions=device_versions,
            statuses=device.status.models if device.status else {},
            releases=release_search.installable(work),
            alerts=alert_search.matching(work, device=device.id).all(),
            kind_of=kind_of,
            model=model,
            period=period,
            charts=_charts(work, device, model, frame),
            timings=timing_views.of_device(work, device),
            cameras=camera_page.panels(work, device, settings, frame, camera),
            captures=capture_views.of_device(work, device),
            settings=settings,
            failed=device_views.failed_versions(work, device),
            absence=connections.absence(work, device, log),
            events=_timeline(work, device, connections.history(work, device, log), page),
            rollouts=rollout_search.of_device(work, device.id, ROLLOUTS),
        )


@router.post("/devices/{name}")
def change_device(ctx: Ctx, name: str, form: Edit) -> Done:
    change = checked(
        devices.DeviceChange,
        name=form.name and form.name.strip(),
        labels=typed_pairs(form.labels),
        bytes_per_second=None if form.cap is None else parse_bytes(form.cap.strip() or "0"),
    )
    return Done(message="Saved.", go=f"/devices/{devices.change_device(ctx, name, change).name}")


def _timeline(
    work: Work, device: Device, changes: Sequence[ConnectionView], page: int
) -> paging.Listing[DeviceEvent | ConnectionView]:
    """Returns one page of a device's events and connection changes, newest first."""
    reported = device_views.events_of(work, device)
    total = reported.count() + len(changes)
    page = min(page, paging.last_page(total, EVENTS))
    # However the changes fall, so many events come before this page.
    skipped = max(0, (page - 1) * EVENTS - len(changes))
    events = reported.page(skipped, EVENTS + len(changes))
    entries: list[DeviceEvent | ConnectionView] = [*events, *changes]
    entries.sort(key=lambda it: -it.at)
    return paging.Listing(entries[(page - 1) * EVENTS - skipped :][:EVENTS], total, page, EVENTS)


def _charts(work: Work, device: Device, model: str, frame: Frame) -> list[Chart]:
    rows = series.device_traffic(work, frame, device.id, model)
    steps = [merged(it.stats for it in step) for step in rows]
    memory = {"Latest": [it.memory_bytes or None for it in steps]}
    heat = {"Hottest sensor": [it.celsius for it in series.device_usage(work, frame, device.id)]}
    # A step holds all of a model's sources together, so only a sole source can be charted.
    sources = [it for key, it in device.windows.items() if key.partition("/")[0] == model]
    scenes = sources[0].looks.scenes if len(sources) == 1 else ()
    shifts, limits = zip(*(_drift(scenes, step) for step in steps), strict=True)
    return [
        *traffic.usual_charts(frame, steps),
        Chart("The model's memory", frame, memory, formatting.size),
        Chart("Temperature", frame, heat, formatting.celsius, empty="It has reported no sensor."),
        Chart(
            "Drift from its own past",
            frame,
            {"Largest shift": shifts, "Limit": limits},
            formatting.number,
            empty="It needs 50 pictures or sounds, all from one camera or all from the API.",
        ),
    ]


def _drift(scenes: Sequence[Stats], seen: Stats) -> tuple[float | None, float | None]:
    """Returns the largest shift from the most similar scene, and that shift's limit."""
    apart = (drift.shifts(scene, seen).values() for scene in scenes)
    largest = [max((abs(it), limit) for it, limit in shifts) for shifts in apart if shifts]
    return min(largest, default=(None, None))
