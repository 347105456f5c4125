"""Routes for join tokens, devices and alerts."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from fleet_server import alerts
from fleet_server.api.common import YEAR_SECONDS, Body, Ctx, RowId, read_body
from fleet_server.api.enrolment import enrol
from fleet_server.devices import enrolment, inventory, presence, views
from ota.field_report import MAX_REPORT_BYTES, SignedReport
from ota.formats import NAME_PATTERN, decode
from ota.units import parse_pairs

router = APIRouter(tags=["devices"])


class TokenRequest(Body):
    uses: int = Field(default=1, ge=1, le=1_000_000)
    expires_in_seconds: float = Field(default=7 * 86_400, gt=0, le=10 * YEAR_SECONDS)
    labels: dict[str, str] = Field(default={})


class Token(BaseModel):
    token: str
    uses: int
    expires: float


class DeviceChange(Body):
    name: str | None = Field(default=None, pattern=f"^{NAME_PATTERN}$")
    labels: dict[str, str] = Field(default={}, description="An empty value removes its label.")
    bytes_per_second: int | None = Field(
        default=None, ge=0, le=2**40, description="0 lifts the cap."
    )


class Imported(BaseModel):
    name: str
    records: int


@router.post("/join-tokens")
def create_join_token(ctx: Ctx, body: TokenRequest) -> Token:
    labels = inventory.checked_labels(body.labels)
    with ctx.fleet.write() as work:
        token = enrolment.invite(work, body.uses, body.expires_in_seconds, labels)
        return Token(token=token, uses=body.uses, expires=work.now + body.expires_in_seconds)


@router.get("/devices")
def list_devices(
    ctx: Ctx, select: Annotated[list[str] | None, Query(description="key=value")] = None
) -> list[views.DeviceView]:
    selector = parse_pairs(select or [])
    with ctx.fleet.read() as work:
        chosen = [it for it in inventory.active_devices(work) if inventory.matches(it, selector)]
        return [views.summary(device, work.now) for device in chosen]


@router.get("/devices/{name}")
def show_device(ctx: Ctx, name: str) -> views.DeviceDetail:
    with ctx.fleet.read() as work:
        return views.detail(work, inventory.find_device(work, name))


@router.patch("/devices/{name}")
def change_device(ctx: Ctx, name: str, body: DeviceChange) -> views.DeviceView:
    with ctx.fleet.write() as work:
        device = inventory.find_device(work, name)
        inventory.rename(work, device, body.name or device.name)
        inventory.relabel(device, body.labels)
        if body.bytes_per_second is not None:
            inventory.cap_bandwidth(work, device, body.bytes_per_second)
        return views.summary(device, work.now)


@router.post("/devices/{name}/revoke")
def revoke_device(ctx: Ctx, name: str) -> views.DeviceView:
    with ctx.fleet.write() as work:
        inventory.revoke(work, device := inventory.find_device(work, name))
    ctx.apply_trust()
    return views.summary(device, work.now)


@router.post("/devices/{name}/benchmark")
def ask_for_benchmark(ctx: Ctx, name: str) -> views.DeviceDetail:
    """The results appear among the device's `benchmarks` once it has reported them."""
    with ctx.fleet.write() as work:
        inventory.ask_for_benchmark(work, device := inventory.find_device(work, name))
        return views.detail(work, device)


@router.post("/enrolments")
async def admit_device(ctx: Ctx, request: Request) -> Response:
    """Takes the file from `edgefleet-agent enroll --request`, and gives the reply."""
    return await enrol(ctx, request)


@router.post("/field-reports")
async def import_report(ctx: Ctx, request: Request) -> Imported:
    """Takes the file from `edgefleet-agent report`."""
    signed = decode(await read_body(request, MAX_REPORT_BYTES), SignedReport, "report")

    def take() -> Imported:
        with ctx.fleet.write() as work:
            device, records = presence.import_report(work, signed)
            return Imported(name=device.name, records=records)

    return await run_in_threadpool(take)


@router.get("/alerts")
def list_alerts(ctx: Ctx, acknowledged: bool = False) -> list[alerts.AlertView]:
    with ctx.fleet.read() as work:
        return alerts.list_alerts(work, acknowledged=acknowledged)


@router.post("/alerts/{alert_id}/acknowledge")
def acknowledge_alert(ctx: Ctx, alert_id: RowId) -> alerts.AlertView:
    with ctx.fleet.write() as work:
        return alerts.acknowledge(work, alert_id)
