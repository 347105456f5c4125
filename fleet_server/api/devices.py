"""Routes for devices and groups."""

from collections import Counter
from typing import Any

import msgspec
from fastapi import APIRouter
from pydantic import BaseModel, Field
from sqlmodel import col, select

from fleet_server.api.common import Body, Ctx, Paged, Select, Word
from fleet_server.api.rollouts import ACCEPTING
from fleet_server.devices import inventory, labels, views
from fleet_server.errors import ConflictError
from fleet_server.rollouts import audience, operations
from fleet_server.rollouts.states import OPEN
from fleet_server.store.tables.devices import Expected, Group
from fleet_server.store.tables.rollouts import Rollout
from ota.units import parse_pairs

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


class Labelled(BaseModel):
    updated: int
    expected: list[str]  # Not enrolled yet. They get their labels when they do.


class HardwareView(BaseModel):
    capabilities: dict[str, Any]
    devices: int


class GroupRequest(Body):
    select: dict[str, str] = Field(min_length=1, max_length=32)


class GroupView(BaseModel):
    name: str
    select: dict[str, str]
    devices: int


@router.get("/devices")
def list_devices(
    ctx: Ctx, page: Paged, select: Select = None, group: str | None = None
) -> list[views.DeviceView]:
    with ctx.fleet.read() as work:
        if select or group is not None:
            chosen = page.of(inventory.select_ids(work, parse_pairs(select or []), group))
        else:
            chosen = page.rows(work, inventory.ALL_IDS)
        return [views.summary(device, work.now) for device in inventory.load(work, chosen)]


@router.get("/devices/{name}")
def show_device(ctx: Ctx, name: str) -> views.DeviceDetail:
    with ctx.fleet.read() as work:
        return views.detail(work, inventory.find_device(work, name))


@router.patch("/devices/{name}")
def change_device(ctx: Ctx, name: str, body: DeviceChange) -> views.DeviceView:
    with ctx.write(body) as work:
        device = inventory.find_device(work, name)
        inventory.rename(work, device, body.name or device.name)
        labels.grant(device, body.labels)
        if body.bytes_per_second is not None:
            inventory.cap_bandwidth(work, device, body.bytes_per_second)
        audience.catch_up(work, device)
        return views.summary(device, work.now)


@router.post("/labels")
def label_devices(ctx: Ctx, body: Labelling) -> Labelled:
    """All or nothing."""
    with ctx.write(body) as work:
        enrolled = {device.name: device for device in inventory.active_devices(work)}
        for name, changes in body.devices.items():
            if device := enrolled.get(name):
                labels.grant(device, changes)
                audience.catch_up(work, device)
            else:
                earlier = row.labels if (row := work.db.get(Expected, name)) else {}
                kept = {key: value for key, value in (earlier | changes).items() if value}
                work.db.merge(Expected(name=name, labels=labels.checked(kept)))
        expected = sorted(body.devices.keys() - enrolled.keys())
        return Labelled(updated=len(body.devices) - len(expected), expected=expected)


@router.post("/devices/{name}/approve")
def approve_device(ctx: Ctx, name: str) -> views.DeviceView:
    with ctx.write() as work:
        audience.approve(work, device := inventory.find_device(work, name))
        return views.summary(device, work.now)


@router.post("/devices/{name}/revoke")
def revoke_device(ctx: Ctx, name: str) -> views.DeviceView:
    with ctx.write() as work:
        inventory.revoke(work, device := inventory.find_device(work, name))
    ctx.apply_trust()
    return views.summary(device, work.now)


@router.post("/devices/{name}/benchmark")
def ask_for_benchmark(ctx: Ctx, name: str) -> views.DeviceDetail:
    """The results appear among the device's `benchmarks` once it has reported them."""
    with ctx.write() as work:
        inventory.ask_for_benchmark(work, device := inventory.find_device(work, name))
        return views.detail(work, device)


@router.put("/devices/{name}/pins/{model}")
def pin_device(ctx: Ctx, name: str, model: Word, body: Pin) -> views.DeviceView:
    with ctx.write(body if body.accept_changes else body.version or "") as work:
        device = inventory.find_device(work, name)
        operations.pin(work, device, model, body.version, body.accept_changes)
        return views.summary(device, work.now)


@router.delete("/devices/{name}/pins/{model}")
def unpin_device(ctx: Ctx, name: str, model: Word) -> views.DeviceView:
    with ctx.write() as work:
        operations.unpin(work, device := inventory.find_device(work, name), model)
        return views.summary(device, work.now)


@router.get("/hardware")
def list_hardware(ctx: Ctx, select: Select = None, group: str | None = None) -> list[HardwareView]:
    """Each kind of hardware among the devices, with its runtimes."""
    with ctx.fleet.read() as work:
        devices = inventory.select_devices(work, parse_pairs(select or []), group)
        kinds = Counter(msgspec.json.encode(it.hello.capabilities) for it in devices)
    return [
        HardwareView(capabilities=msgspec.json.decode(it), devices=n)
        for it, n in kinds.most_common()
    ]


@router.get("/groups")
def list_groups(ctx: Ctx, page: Paged) -> list[GroupView]:
    with ctx.fleet.read() as work:
        devices = inventory.active_devices(work)
        return [
            GroupView(
                **group.model_dump(),
                devices=sum(labels.matches(it, group.select) for it in devices),
            )
            for group in page.rows(work, select(Group).order_by(Group.name))
        ]


@router.put("/groups/{name}")
def save_group(ctx: Ctx, name: Word, body: GroupRequest) -> GroupView:
    with ctx.write(body) as work:
        work.db.merge(Group(name=name, select=labels.checked(body.select)))
        for device in (devices := inventory.select_devices(work, body.select)):
            audience.catch_up(work, device)
        return GroupView(name=name, select=body.select, devices=len(devices))


@router.delete("/groups/{name}", status_code=204)
def delete_group(ctx: Ctx, name: str) -> None:
    with ctx.write() as work:
        work.db.delete(labels.find_group(work, name))
        for rollout in work.db.exec(select(Rollout).where(col(Rollout.followed))):
            if rollout.plan.group == name and rollout.state in OPEN:
                raise ConflictError(
                    f"Rollout {rollout.id} uses that group. Finish or abort it first."
                )
            rollout.followed = rollout.plan.group != name
