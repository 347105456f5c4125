"""Puts a release, and an assignment for each chosen device, into one file for a USB stick."""

from dataclasses import dataclass
from pathlib import Path

from fleet_server.devices import assignments, telemetry
from fleet_server.devices.placement import Placer
from fleet_server.errors import ConflictError
from fleet_server.fleet import Work
from fleet_server.registry import releases
from fleet_server.rollouts import audience, replacing
from fleet_server.rollouts.plan import Plan
from fleet_server.trust import repository
from ota.assignment import Order, Shadowing
from ota.bundle import Index, Letter
from ota.manifest import AGENT
from ota.transfer import names
from ota.trust.envelope import Validity

SHADOWED = Plan().min_samples  # Live inputs, where the operator names a floor.


@dataclass(frozen=True)
class Contents:
    index: Index
    letters: dict[str, Letter]
    objects: dict[str, bytes | Path]


def gather(work: Work, name: str, version: str, plan: Plan, seconds: float) -> Contents:
    """Each letter takes a sequence number, but devices that are online are told nothing."""
    if name == AGENT:
        raise ConflictError("A bundle cannot carry the agent. Install its wheel there with pip.")
    release = releases.check_installable(work, name, version)
    release.exported_until = max(release.exported_until, work.now + seconds)
    placer, letters, manifests, reasons = Placer(work, name, version, plan.limits), {}, set(), []
    placed = [(device, placer.place(device)) for device in audience.selected(work, plan)]
    takers = [device for device, placement in placed if placement.choices]
    found = replacing.compare_with_replaced(work, name, version, takers)
    replacing.require_sound(name, found, plan)
    shadow = None if plan.min_agreement is None else Shadowing(plan.min_agreement, SHADOWED)
    for device, placement in placed:
        if not placement.choices:
            reasons.append(f"For {device.name}: {placement.why_not}")
            continue
        device.issued += 1
        compare = replacing.predecessors(work, name, version).comparing(
            device, plan, found, goes_first=True
        )
        order = Order(
            device.issued, version, placement.choices, plan.device_limits, False, shadow, compare
        )
        envelope = assignments.seal(work, device, device.issued, {name: order})
        letters[device.id] = Letter(envelope, telemetry.last_receipt(device))
        manifests |= {choice.manifest for choice in placement.choices}
    if not letters:
        raise ConflictError(f"No selected device can take {name}:{version}. {reasons[0]}")

    repository.stamp(work)  # Devices check the metadata as of the bundle's making.
    validity = repository.sealed(work, Validity(int(work.now), int(work.now + seconds)))
    hashes = {f.sha256 for it in manifests for f in releases.read_manifest(work, it).files}
    files = {names.file(sha256): work.blobs.path(sha256) for sha256 in sorted(hashes | manifests)}
    return Contents(Index(name, version, validity), letters, {**_metadata(work), **files})


def _metadata(work: Work) -> dict[str, bytes]:
    texts = {names.metadata("timestamp"): repository.newest_text(work, "timestamp")}
    for role in ("snapshot", "targets"):
        version = repository.newest(work, role).version
        texts[names.metadata(role, version)] = repository.newest_text(work, role)
    for version, text in enumerate(repository.roots_from(work, 1), start=1):
        texts[names.metadata("root", version)] = text
    return {name: text.encode() for name, text in texts.items()}
