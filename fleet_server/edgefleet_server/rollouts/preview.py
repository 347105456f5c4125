"""What a rollout would do, device by device, without doing it."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

from pydantic import BaseModel

from edgefleet_ota.delta.layout import SMALLEST_FOR_A_DELTA
from edgefleet_ota.manifest import File
from edgefleet_server.domain.plan import Plan
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.registry import comparisons, deltas
from edgefleet_server.registry.comparisons import ComparisonView
from edgefleet_server.registry.releases import (
    artifacts_of,
    carries_samples,
    read_manifest,
)
from edgefleet_server.rollouts.survey import Survey, SurveyedDevice, survey
from edgefleet_server.store.tables.registry import Artifact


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
    held: dict[str, str]  # The sites that it would leave out, and why.
    carries_samples: bool | None
    notices: list[str]  # Such as that the release is already on its way.
    fingerprint: str  # For `as_previewed`.


class _Route(NamedTuple):
    held: str | None  # The hashes of manifests.
    wanted: str


def preview(fleet: Fleet, model: str, version: str, plan: Plan) -> Preview:
    """Previews a rollout. The deltas are really made, and are kept for the rollout."""
    with fleet.read() as work:
        found = survey(work, model, version, plan)
        artifacts = {it.target: it for it in artifacts_of(work, model, version, reserve=True)}
        size_of = cache(partial(_bytes, fleet, work))
        forecasts = [_forecast(found, it, artifacts, size_of) for it in found.devices]
        return Preview(
            model=model,
            version=version,
            bytes=sum(it.bytes for it in forecasts),
            devices=forecasts,
            comparisons=list(map(comparisons.view, found.comparisons)),
            refusal=found.refusal,
            held={it.site: it.why_not for it in found.devices if it.is_held},
            carries_samples=carries_samples(list(artifacts.values())),
            notices=found.notices,
            fingerprint=found.fingerprint,
        )


def _forecast(
    found: Survey,
    device: SurveyedDevice,
    artifacts: Mapping[str, Artifact],
    size_of: Callable[[_Route], int],
) -> Forecast:
    artifact = artifacts.get(device.target or "")
    lack = artifact and not device.has_it and _lack_of_disk(device.disk_free_bytes, artifact.size)
    if artifact is None or lack:
        reason = lack or device.why_not
        return Forecast(
            name=device.name, target=None, precision=None, wave=None, bytes=0, reason=reason
        )
    return Forecast(
        name=device.name,
        target=artifact.target,
        precision=artifact.precision,
        wave=found.wave_of[device.device] + 1,
        bytes=0 if device.has_it else size_of(_Route(device.serving, artifact.manifest)),
        reason="",
    )


def _lack_of_disk(free: int | None, needed: int) -> str | None:
    if free is not None and free < needed:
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
