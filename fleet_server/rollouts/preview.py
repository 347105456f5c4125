"""What a rollout would do, device by device, without doing it."""

from typing import NamedTuple

from pydantic import BaseModel
from sqlmodel import col, select

from fleet_server.devices.placement import Placer
from fleet_server.fleet import Fleet, Work
from fleet_server.registry import comparisons, deltas
from fleet_server.registry.comparisons import ComparisonView
from fleet_server.registry.releases import (
    artifacts_of,
    carries_samples,
    check_installable,
    read_manifest,
)
from fleet_server.rollouts import audience, operations, replacing
from fleet_server.rollouts.plan import Plan
from fleet_server.store.tables.devices import Device, Standing
from fleet_server.store.tables.registry import Release
from ota.comparison import refusal
from ota.delta.layout import SMALLEST_FOR_A_DELTA
from ota.manifest import AGENT, File


class Forecast(BaseModel):
    name: str
    target: str | None  # Null if it would get nothing.
    precision: str | None
    wave: int | None
    bytes: int  # To send, after deltas, without the few kilobytes of signed metadata.
    reason: str


class Preview(BaseModel):
    model: str
    version: str
    bytes: int
    devices: list[Forecast]
    comparisons: list[ComparisonView]  # With each release that it would replace.
    refusal: str | None  # Why it would not start.
    carries_samples: bool | None


class _Route(NamedTuple):
    held: str | None  # The hashes of manifests.
    wanted: str


def preview(fleet: Fleet, model: str, version: str, plan: Plan) -> Preview:
    """The deltas are really made, and kept for the rollout."""
    with fleet.read() as work:
        operations.check_plan(plan)
        check_installable(work, model, version)
        devices, placer = audience.selected(work, plan), Placer(work, model, version, plan.limits)
        placed = {device.id: placer.place(device) for device in devices}
        wave_of = audience.divide(work, f"{model}:{version}", plan, devices, placed)
        sizes: dict[_Route, int] = {}
        forecasts = []
        for device in devices:
            forecast = Forecast(
                name=device.name,
                target=None,
                precision=None,
                wave=None,
                bytes=0,
                reason=placed[device.id].why_not,
            )
            if choices := placed[device.id].choices:
                artifact = next(it for it in placer.artifacts if it.target == choices[0].target)
                now = device.serving(model)
                route = _Route(now.manifest if now else None, artifact.manifest)
                if now and now.version == version:
                    route = _Route(now.manifest, now.manifest)
                elif lack := _lack_of_disk(device, artifact.size):
                    forecasts.append(forecast.model_copy(update={"reason": lack}))
                    continue
                sizes[route] = sizes[route] if route in sizes else _bytes(fleet, work, route)
                forecast = Forecast(
                    name=device.name,
                    target=artifact.target,
                    precision=artifact.precision,
                    wave=wave_of[device.id] + 1,
                    bytes=sizes[route],
                    reason="",
                )
            forecasts.append(forecast)
        takers = [device for device in devices if device.id in wave_of]
        found = replacing.compare_with_replaced(work, model, version, takers)
        return Preview(
            model=model,
            version=version,
            bytes=sum(it.bytes for it in forecasts),
            devices=forecasts,
            comparisons=list(map(comparisons.view, found)),
            refusal=None if plan.accept_changes else refusal(model, found),
            carries_samples=carries_samples(artifacts_of(work, model, version)),
        )


def compare_ahead(fleet: Fleet, model: str, version: str) -> None:
    """Comparing takes a while, and is remembered. So it is done before the turn to write."""
    with fleet.read() as work:
        check_installable(work, model, version)
        served = select(Standing.version).filter_by(model=model).distinct()
        held = select(Release.version).filter_by(name=model, collected=None)
        query = held.where(col(Release.version).in_(served), Release.version != version)
        for old in (
            work.db.exec(query.limit(replacing.MOST_COMPARED)).all() if model != AGENT else ()
        ):
            comparisons.compare(work, model, old, version)


def _lack_of_disk(device: Device, needed: int) -> str | None:
    if device.vitals and (free := device.vitals.disk_free_bytes) < needed:
        return f"It would wait for {needed / 1e6:.0f} MB of disk; {free / 1e6:.0f} MB is free."
    return None


def _bytes(fleet: Fleet, work: Work, route: _Route) -> int:
    if route.held == route.wanted:
        return 0
    held = read_manifest(work, route.held) if route.held and work.blobs.size(route.held) else None
    have = held.files if held else ()
    needed = {file.sha256: file for file in read_manifest(work, route.wanted).files}
    missing = [file for sha256, file in needed.items() if all(it.sha256 != sha256 for it in have)]
    return (work.blobs.size(route.wanted) or 0) + sum(_size(fleet, file, have) for file in missing)


def _size(fleet: Fleet, file: File, have: tuple[File, ...]) -> int:
    if file.size < SMALLEST_FOR_A_DELTA:
        return file.size
    name = file.path.rpartition("/")[2]
    alike = sorted(
        (it for it in have if it.path.rpartition("/")[2] == name),
        key=lambda it: it.path != file.path,
    )
    return deltas.ensure_delta(fleet, file.sha256, alike[0].sha256 if alike else "").size
