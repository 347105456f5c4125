"""Puts a release, and an assignment for each chosen device, into one file for a USB stick."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from edgefleet_common.encryption import decrypting, encrypting, new_key
from edgefleet_common.wording import name_some
from edgefleet_ota.assignment import Order, Shadowing
from edgefleet_ota.bundle import DeviceEntry, Index, Opener, header_for, write_bundle
from edgefleet_ota.formats import DECRYPT
from edgefleet_ota.manifest import AGENT
from edgefleet_ota.telemetry import Receipt
from edgefleet_ota.transfer import names
from edgefleet_ota.trust.envelope import Validity
from edgefleet_server.batches import in_batches
from edgefleet_server.device_settings import documents
from edgefleet_server.devices import assignments, inventory
from edgefleet_server.devices.placement import Placer
from edgefleet_server.domain.plan import Plan
from edgefleet_server.errors import ConflictError
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.registry import releases
from edgefleet_server.rollouts import outside_releases, replacing
from edgefleet_server.rollouts.history import history_of, situation_of
from edgefleet_server.rollouts.reconciler import reconcile
from edgefleet_server.rollouts.survey import Survey, survey
from edgefleet_server.samples import receipts
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.trust import repository

SHADOWED = Plan().min_samples  # Live inputs, where the operator names a floor.
MAX_NAMED = 20  # Devices, in a message.


class CannotDecryptError(ConflictError):
    code = "cannot_decrypt"


@dataclass(frozen=True)
class Contents:
    index: Index
    per_device: dict[str, DeviceEntry]
    objects: dict[str, bytes | Opener]
    held: int  # The devices that it leaves out, as their site is held.
    public_keys: dict[str, str]  # By device.

    @contextmanager
    def as_file(self, scratch: Path, *, encrypted: bool) -> Iterator[BinaryIO]:
        """Even a plain bundle is encrypted while it waits in `scratch`."""
        with tempfile.TemporaryFile(dir=scratch) as file:
            with encrypting(file, key := new_key(), header_for(key, self.public_keys)) as plain:
                write_bundle(plain, self.index, self.per_device, self.objects)
            yield file if encrypted else decrypting(file, key)


def pack(
    fleet: Fleet,
    audited: AbstractContextManager[Work],
    name: str,
    version: str,
    plan: Plan,
    seconds: float,
    *,
    encrypted: bool,
) -> Contents:
    """Signs an assignment for each chosen device, and gathers the files that those need.

    Each takes a sequence number, but devices that are online are told nothing.
    """
    with fleet.read() as work:
        _check(found := survey(work, name, version, plan, is_gated=False))
        public_keys = _public_keys(work, found) if encrypted else {}
    with audited as work:
        _note_export(work, found, seconds)
    per_device: dict[str, DeviceEntry] = {}
    manifests: set[str] = set()

    def sign_assignments(work: Work, ids: Sequence[str]) -> int:
        more, theirs = _assignments(work, found, ids)
        per_device.update(more)
        manifests.update(theirs)
        return len(more)

    in_batches(fleet, [it.device for it in found.devices if it.target], sign_assignments)
    with fleet.write() as work:
        index, objects = _shared_contents(work, found, seconds, manifests)
    recipients = {device: key for device, key in public_keys.items() if device in per_device}
    return Contents(index, per_device, objects, sum(it.is_held for it in found.devices), recipients)


def _check(found: Survey) -> None:
    if found.model == AGENT:
        raise ConflictError("A bundle cannot carry the agent. Install its wheel there with pip.")
    found.require_acceptable()


def _public_keys(work: Work, found: Survey) -> dict[str, str]:
    """Returns the chosen devices' keys, if all of them can decrypt."""
    keys, unable = {}, []
    for device in inventory.load(work, [it.device for it in found.devices if it.target]):
        keys[device.id] = device.public_key
        if DECRYPT not in device.hello.features:
            unable.append(device.name)
    if unable:
        raise CannotDecryptError(
            f"The agents of these devices cannot decrypt a bundle: {name_some(unable, MAX_NAMED)}. "
            "Upgrade them and import a report from each, or select other devices. With "
            "--unencrypted they can install it, and whoever finds it can read its models."
        )
    return keys


def _note_export(work: Work, found: Survey, seconds: float) -> None:
    release = releases.check_installable(work, found.model, found.version)
    release.exported_until = max(release.exported_until, work.now + seconds)


def _assignments(
    work: Work, found: Survey, ids: Sequence[str]
) -> tuple[dict[str, DeviceEntry], set[str]]:
    """Signs the devices' assignments, and also returns the manifests that they name."""
    name, version, plan = found.model, found.version, found.plan
    placer = Placer(work, name, version, plan.limits, reserve=False)
    per_device, manifests = {}, set[str]()
    shadow = None if plan.min_agreement is None else Shadowing(plan.min_agreement, SHADOWED)
    for device in inventory.load(work, ids):
        if device.revoked or device.retiring or not (choices := placer.place(device).choices):
            continue
        if history_of(work, name).removals:  # A sweep may not have come to it yet.
            reconcile(work, device, name)
        documents.refresh(work, device, even_if_unheard=True)
        situation = situation_of(work, device, name)
        device.issued += 1
        device.courses = device.courses | {name: outside_releases.with_export(situation, version)}
        compare = replacing.comparing(situation, plan, found.comparisons, goes_first=True)
        order = Order(device.issued, version, choices, plan.device_limits, False, shadow, compare)
        assignments.record_permits(work, device.id, name, order)
        removals = {
            it.model: it.order for it in assignments.intents_of(work, device) if it.order.remove
        }
        envelope = assignments.seal(work, device, device.issued, removals | {name: order})
        settings = documents.signed(work, device)
        per_device[device.id] = DeviceEntry(
            envelope,
            _last_receipt(device),
            settings=settings,
            samples=receipts.for_bundle(work, device.id),
        )
        manifests |= {choice.manifest for choice in choices}
    return per_device, manifests


def _last_receipt(device: Device) -> Receipt | None:
    """Returns the receipt for telemetry that came in a file, which a bundle carries back."""
    return Receipt(device.imported_through) if device.imported_through else None


def _shared_contents(
    work: Work, found: Survey, seconds: float, manifests: set[str]
) -> tuple[Index, dict[str, bytes | Opener]]:
    repository.stamp(work)  # Devices check the metadata as of the bundle's making.
    validity = repository.sealed(work, Validity(int(work.time.trusted), int(work.now + seconds)))
    hashes = {f.sha256 for it in manifests for f in releases.read_manifest(work, it).files}
    files = {names.file(it): partial(work.blobs.fetching, it) for it in sorted(hashes | manifests)}
    return Index(found.model, found.version, validity), {**_metadata(work), **files}


def _metadata(work: Work) -> dict[str, bytes]:
    texts = {names.metadata("timestamp"): repository.newest_text(work, "timestamp")}
    for role in ("snapshot", "targets"):
        version = repository.newest(work, role).version
        texts[names.metadata(role, version)] = repository.newest_text(work, role)
    for version, text in enumerate(repository.roots_from(work, 1), start=1):
        texts[names.metadata("root", version)] = text
    return {name: text.encode() for name, text in texts.items()}
