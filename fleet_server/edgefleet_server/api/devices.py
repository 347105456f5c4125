"""Routes for devices and groups."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import APIRouter
from pydantic import BaseModel, Field

from edgefleet_common.units import parse_pairs
from edgefleet_server.api.common import Body, Ctx, Paged, Select, Word
from edgefleet_server.api.rollouts import ACCEPTING
from edgefleet_server.devices import inventory, labels
from edgefleet_server.fleet import Work
from edgefleet_server.operations import device_changes, groups, label_import
from edgefleet_server.queries import device_views
from edgefleet_server.rollouts import audience, pins
from edgefleet_server.store.tables.devices import Device

router = APIRouter(tags=["devices"])

MAX_ROWS = 100_000


class DeviceChange(Body):
    name: Word | None = None
    labels: dict[str, str] = Field(default={}, description="An empty value removes its label.")
    bytes_per_second: int | None = Field(
        default=None, ge=0, le=2**40, description="0 lifts the cap."
    )


class Pin(Body):
    version: str | None = Field(default=None, description="By default, the one that it serves.")
    accept_changes: bool = Field(default=False, description=ACCEPTING)


class Labelling(Body):
    devices: dict[Word, dict[str, str]] = Field(max_length=MAX_ROWS, description="Labels by name.")


class GroupRequest(Body):
    select: dict[str, str] = Field(min_length=1, max_length=32)


class GroupView(BaseModel):
    name: str
    select: dict[str, str]
    devices: int


@router.get("/devices")
def list_devices(
    ctx: Ctx, page: Paged, select: Select = None, group: str | None = None, revoked: bool = False
) -> list[device_views.DeviceView]:
    """Lists the devices. With `revoked`, it lists those that were revoked instead."""
    with ctx.fleet.read() as work:
        if revoked:
            chosen = page.rows(inventory.revoked_ids(work, parse_pairs(select or []), group))
        elif select or group is not None:
            chosen = page.of(inventory.select_ids(work, parse_pairs(select or []), group))
        else:
            chosen = page.rows(inventory.active_ids(work))
        return [device_views.summary(device, work.now) for device in inventory.load(work, chosen)]


@router.get("/devices/{name}")
def show_device(ctx: Ctx, name: str) -> device_views.DeviceDetail:
    with ctx.fleet.read() as work:
        return device_views.detail(work, inventory.find_even_if_revoked(work, name))


@router.patch("/devices/{name}")
def change_device(ctx: Ctx, name: str, body: DeviceChange) -> device_views.DeviceView:
    with changing(ctx, name, body) as (work, device):
        inventory.rename(work, device, body.name or device.name)
        labels.grant(device, body.labels)
        if body.bytes_per_second is not None:
            inventory.cap_bandwidth(work, device, body.bytes_per_second)
        audience.catch_up(work, device)
        return device_views.summary(device, work.now)


@router.post("/labels")
def label_devices(ctx: Ctx, body: Labelling) -> label_import.Labelled:
    """Sets labels on many devices by name.

    If any row is bad, nothing changes. If it is cut short, a repeat does the rest.
    """
    return label_import.import_labels(ctx.fleet, ctx.caller.name, body.devices)


@router.post("/devices/{name}/approve")
def approve_device(ctx: Ctx, name: str) -> device_views.DeviceView:
    return _change_one(ctx, name, device_changes.Approve())


@router.post("/devices/{name}/revoke")
def revoke_device(ctx: Ctx, name: str) -> device_views.DeviceView:
    revoked = _change_one(ctx, name, device_changes.Revoke())
    ctx.apply_trust()
    return revoked


@router.post("/devices/{name}/retire")
def retire_device(ctx: Ctx, name: str) -> device_views.DeviceView:
    """Has a device delete its models, settings and log when it is next heard, and revokes it."""
    with changing(ctx, name) as (work, device):
        audience.retire(work, device)
        return device_views.summary(device, work.now)


@router.post("/devices/{name}/benchmark")
def ask_for_benchmark(ctx: Ctx, name: str) -> device_views.DeviceDetail:
    """Asks a device to measure its models.

    The results appear among the device's `benchmarks` once it has reported them.
    """
    with changing(ctx, name) as (work, device):
        inventory.ask_for_benchmark(work, device)
        return device_views.detail(work, device)


@router.put("/devices/{name}/pins/{model}")
def pin_device(ctx: Ctx, name: str, model: Word, body: Pin) -> device_views.DeviceView:
    details = body if body.accept_changes else body.version or ""
    with changing(ctx, name, details) as (work, device):
        pins.pin(work, device, model, body.version, body.accept_changes)
        return device_views.summary(device, work.now)


@router.delete("/devices/{name}/pins/{model}")
def unpin_device(ctx: Ctx, name: str, model: Word) -> device_views.DeviceView:
    with changing(ctx, name) as (work, device):
        pins.unpin(work, device, model)
        return device_views.summary(device, work.now)


@router.get("/hardware")
def list_hardware(
    ctx: Ctx, select: Select = None, group: str | None = None
) -> list[device_views.HardwareView]:
    """Lists each kind of hardware among the devices, with its runtimes."""
    with ctx.fleet.read() as work:
        ids = inventory.select_ids(work, parse_pairs(select or []), group)
        return device_views.hardware(work, ids)


@router.get("/groups")
def list_groups(ctx: Ctx, page: Paged) -> list[GroupView]:
    with ctx.fleet.read() as work:
        return [
            GroupView(**group.model_dump(), devices=inventory.count_matching(work, group.select))
            for group in page.rows(labels.all_groups(work))
        ]


@router.put("/groups/{name}")
def save_group(ctx: Ctx, name: Word, body: GroupRequest) -> GroupView:
    with ctx.write(body) as work:
        before = groups.save(work, name, body.select)
    with ctx.fleet.read() as work:
        ids = inventory.select_ids(work, body.select)
        leaving = set(inventory.select_ids(work, before)).difference(ids)
    device_changes.catch_up(ctx.fleet, [*ids, *leaving])
    return GroupView(name=name, select=body.select, devices=len(ids))


@router.delete("/groups/{name}", status_code=204)
def delete_group(ctx: Ctx, name: str) -> None:
    with ctx.write() as work:
        groups.delete(work, name)


@contextmanager
def changing(ctx: Ctx, name: str, details: object = "") -> Iterator[tuple[Work, Device]]:
    with ctx.fleet.read() as work:
        device_id = inventory.find_device(work, name).id
    with ctx.write(details, device_id) as work:
        yield work, inventory.find_device(work, device_id)


def _change_one(ctx: Ctx, name: str, change: device_changes.Change) -> device_views.DeviceView:
    with ctx.fleet.write() as work:
        device = inventory.find_device(work, name)
        device_changes.apply(work, ctx.caller.name, change, [device.id])
        return device_views.summary(device, work.now)
