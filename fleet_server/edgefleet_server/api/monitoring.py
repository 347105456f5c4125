"""Routes for alerts, webhooks and the report."""

from typing import Annotated

from fastapi import APIRouter, Query

from edgefleet_common.errors import InputError
from edgefleet_common.units import parse_choices, parse_pairs
from edgefleet_ota.manifest import AGENT
from edgefleet_server.alerting import alerts
from edgefleet_server.api import webhooks
from edgefleet_server.api.common import YEAR_SECONDS, Ctx, Paged, RowId, Select
from edgefleet_server.devices import inventory
from edgefleet_server.monitoring import report, rollups
from edgefleet_server.queries import alert_search, device_views

router = APIRouter(tags=["monitoring"])
router.include_router(webhooks.router)

Seconds = Annotated[float, Query(gt=0, le=2 * YEAR_SECONDS, description="How far to look back.")]
Price = Annotated[float | None, Query(ge=0, le=1e12)]


@router.get("/alerts")
def list_alerts(ctx: Ctx, page: Paged, everything: bool = False) -> list[alerts.AlertView]:
    with ctx.fleet.read() as work:
        found = alert_search.matching(work, everything=everything)
        return [alerts.view(work, it) for it in page.rows(found)]


@router.post("/alerts/{alert_id}/acknowledge")
def acknowledge_alert(ctx: Ctx, alert_id: RowId) -> alerts.AlertView:
    with ctx.write() as work:
        return alerts.acknowledge(work, alert_id)


@router.get("/traffic")
def show_traffic(
    ctx: Ctx, seconds: Seconds = 86_400, select: Select = None, group: str | None = None
) -> list[device_views.TrafficView]:
    """Shows each release's traffic on the fleet, a group or a device."""
    with ctx.fleet.read() as work:
        chosen = inventory.select_ids(work, parse_pairs(select or []), group)
        return device_views.traffic(rollups.of_devices(work, work.now - seconds, chosen))


@router.get("/report")
def show_report(
    ctx: Ctx,
    seconds: Seconds = 7 * 86_400,
    select: Select = None,
    group: str | None = None,
    per_kwh: Price = None,
    per_device_hour: Annotated[
        list[str] | None, Query(description="PRICE, or TARGET=PRICE")
    ] = None,
    approved: Annotated[list[str] | None, Query(description="key=value,value")] = None,
) -> list[report.ReportRow]:
    hourly = parse_pairs(it if "=" in it else f"*={it}" for it in per_device_hour or [])
    options = report.ReportOptions(
        per_kwh,
        {target: _price(it) for target, it in hourly.items()},
        parse_choices(approved or []),
    )
    with ctx.fleet.read() as work:
        devices = inventory.select_ids(work, parse_pairs(select or []), group)
        return [it for it in report.report(work, devices, seconds, options) if it.model != AGENT]


def _price(text: str) -> float:
    try:
        if 0 <= (price := float(text)) <= 1e12:
            return price
    except ValueError:
        pass
    raise InputError(f"{text!r} is not a price. Write a plain number, such as 0.02.")
