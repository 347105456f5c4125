"""Which files a device may download: those of the artifacts that it has been ordered to run.

An earlier order, or one in a bundle, counts while the device has that release, so that it can
repair it. What a device says of itself can therefore close a file to it, and never open one.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache, cached_property, lru_cache

from sqlmodel import col, select

from edgefleet_ota.agent_release import parse_any_manifest
from edgefleet_ota.errors import RejectedError, TamperedError
from edgefleet_ota.formats import digest_of
from edgefleet_server.devices import inventory
from edgefleet_server.devices.labels import is_allowed
from edgefleet_server.errors import DamagedError
from edgefleet_server.fleet import Work
from edgefleet_server.registry import restrictions
from edgefleet_server.store.blobs import Blobs
from edgefleet_server.store.tables.devices import Device, Intent
from edgefleet_server.store.tables.registry import Delta, ModelFile, Permit

Ordered = tuple[str, str, str]  # A model, a version and a manifest's hash.


class NotYetError(Exception):
    """A manifest is on its way from the bucket, so the device should ask again."""


class Permits:
    """Decides what may be downloaded, for one transaction and the devices that ask in it."""

    def __init__(self, work: Work, devices: Collection[str]) -> None:
        self._work, self._asking = work, devices
        self._releases_with = cache(self._look_up_releases)
        self._deltas_named = cache(self._look_up_deltas)
        self._files_of = cache(self._look_up_files)

    def allow(self, device_id: str, sha256: str) -> bool:
        """Whether a device may download a file of a release, or a delta."""
        return self.allow_result(device_id, sha256) or any(
            self.allow_result(device_id, result) and (not base or self.allow_base(device_id, base))
            for result, base in self._deltas_named(sha256)
        )

    def allow_result(self, device_id: str, sha256: str) -> bool:
        if (device := self._admitted.get(device_id)) is None:
            return False
        return self._is_among(self._in_force[device_id], device, sha256) or self._is_among(
            (it for it in self._ever[device_id] if _has(device, it[0], it[1])), device, sha256
        )

    def allow_base(self, device_id: str, sha256: str) -> bool:
        """Whether a device was ever ordered a delta's base, which the delta would reveal."""
        device = self._admitted.get(device_id)
        return device is not None and self._is_among(self._ever[device_id], device, sha256)

    def _is_among(self, ordered: Iterable[Ordered], device: Device, sha256: str) -> bool:
        return any(
            (model, version) in self._releases_with(sha256)
            and (model, version) in self._releases_with(manifest)
            and is_allowed(device, restrictions.of(self._work, model))
            and (sha256 == manifest or sha256 in self._files_of(manifest))
            for model, version, manifest in ordered
        )

    @cached_property
    def _admitted(self) -> dict[str, Device]:
        columns = (Device.revoked, Device.approved, Device.labels, Device.granted)
        devices = inventory.load(self._work, self._asking, *columns, Device.status, Device.issued)
        return {it.id: it for it in devices if it.approved and not it.revoked}

    @cached_property
    def _in_force(self) -> dict[str, list[Ordered]]:
        found: dict[str, list[Ordered]] = defaultdict(list)
        query = select(Intent.device, Intent.model, col(Intent.order))
        for device, model, order in self._work.db.exec(
            query.where(col(Intent.device).in_(self._asking))
        ):
            found[device] += [(model, order.version or "", it.manifest) for it in order.choices]
        return found

    @cached_property
    def _ever(self) -> dict[str, list[Ordered]]:
        found: dict[str, list[Ordered]] = defaultdict(list)
        query = select(Permit.device, Permit.model, Permit.version, Permit.manifest)
        for device, model, version, manifest in self._work.db.exec(
            query.where(col(Permit.device).in_(self._asking))
        ):
            found[device].append((model, version, manifest))
        return found

    def _look_up_releases(self, sha256: str) -> set[tuple[str, str]]:
        query = select(ModelFile.name, ModelFile.version).where(ModelFile.sha256 == sha256)
        return {(name, version) for name, version in self._work.db.exec(query)}

    def _look_up_deltas(self, sha256: str) -> list[tuple[str, str]]:
        return list(
            self._work.db.exec(select(Delta.result, Delta.base).where(Delta.sha256 == sha256))
        )

    def _look_up_files(self, manifest: str) -> frozenset[str]:
        if not self._work.blobs.is_at_hand(manifest):
            raise NotYetError
        try:
            return _listed_in(self._work.blobs, manifest)
        except (RejectedError, DamagedError):  # Until its release is published again.
            return frozenset()


def _has(device: Device, model: str, version: str) -> bool:
    """Whether a device says that it serves a release, holds it, or is installing it."""
    if device.status is None or device.status.serial[1] < device.issued:
        return True  # It may have taken a bundle since it last spoke.
    if (status := device.status.models.get(model)) is None:
        return False
    # One whose release does not load serves nothing, and so does not name it.
    return not status.serving or version in (status.serving.version, status.wanted, *status.held)


@lru_cache(maxsize=256)
def _listed_in(blobs: Blobs, manifest: str) -> frozenset[str]:
    with blobs.open(manifest) as stored:
        data = stored.read()
    if digest_of(data) != manifest:
        raise TamperedError("The manifest differs from its hash.")
    return frozenset(file.sha256 for file in parse_any_manifest(data).files)
