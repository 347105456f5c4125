"""Which files a device may download: those of a release that is not restricted away from it."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache, cached_property

from sqlmodel import col, select

from fleet_server.devices import inventory
from fleet_server.devices.labels import is_allowed
from fleet_server.fleet import Work
from fleet_server.store.tables.devices import Device
from fleet_server.store.tables.registry import Delta, ModelFile, Release


class Permits:
    """For one transaction, and the devices that ask in it."""

    def __init__(self, work: Work, devices: Collection[str]) -> None:
        self._work, self._asking = work, devices
        self._restrictions = cache(self._look_up)

    def allow(self, device_id: str, sha256: str) -> bool:
        device = self._admitted.get(device_id)
        return device is not None and any(
            is_allowed(device, restriction) for restriction in self._restrictions(sha256)
        )

    @cached_property
    def _admitted(self) -> dict[str, Device]:
        columns = (Device.revoked, Device.approved, Device.labels, Device.granted)
        devices = inventory.load(self._work, self._asking, *columns)
        return {it.id: it for it in devices if it.approved and not it.revoked}

    def _look_up(self, sha256: str) -> Sequence[Mapping[str, Sequence[str]]]:
        db = self._work.db
        results = [sha256, *db.exec(select(Delta.result).where(Delta.sha256 == sha256))]
        same = (col(Release.name) == ModelFile.name) & (col(Release.version) == ModelFile.version)
        query = select(Release.restriction).join(ModelFile, same)
        return db.exec(query.where(col(ModelFile.sha256).in_(results))).all()
