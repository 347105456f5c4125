"""Which files a device may download: those of a release that is not restricted away from it."""

import time
from functools import lru_cache

from sqlmodel import col, select

from fleet_server.devices.labels import is_allowed
from fleet_server.fleet import Fleet
from fleet_server.store.tables import Delta, Device, ModelFile, Release

REMEMBERED_SECONDS = 2  # So that a download does not ask the database about every chunk.


class Permits:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._remembered = lru_cache(maxsize=4096)(self._look_up)

    def allow(self, device: str, sha256: str) -> bool:
        moment = int(time.monotonic() / REMEMBERED_SECONDS)
        return self._remembered(device, sha256, moment) or self._look_up(device, sha256, moment)

    def _look_up(self, device_id: str, sha256: str, _moment: int) -> bool:
        with self._fleet.read() as work:
            device = work.db.get(Device, device_id)
            if device is None or device.revoked or not device.approved:
                return False
            results = [sha256, *work.db.exec(select(Delta.result).where(Delta.sha256 == sha256))]
            same = (col(Release.name) == ModelFile.name) & (
                col(Release.version) == ModelFile.version
            )
            query = (
                select(Release.restriction)
                .join(ModelFile, same)
                .where(col(ModelFile.sha256).in_(results))
            )
            return any(is_allowed(device, restriction) for restriction in work.db.exec(query))
