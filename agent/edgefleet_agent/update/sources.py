"""The server as a source of updates, which all of a device's models share under one cap."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from edgefleet_agent.core import Core
from edgefleet_agent.state.identity import Keystore
from edgefleet_agent.update.fetcher import UpdateSource
from edgefleet_ota.errors import TransferError
from edgefleet_ota.transfer.source import Metered, Pace


class _Offline:
    def stream(self, name: str, offset: int = 0) -> Iterator[bytes]:
        raise TransferError("It is waiting for the server, or for an offline bundle.")


OFFLINE = UpdateSource(_Offline(), lambda trust, source: 0)


class Downloader:
    def __init__(self, core: Core, keystore: Keystore) -> None:
        self._core, self.keystore = core, keystore
        self._pace = Pace(self._rate)
        self.online = OFFLINE

    def connect(self, supply: UpdateSource) -> None:
        self.online = supply
        self._core.wake_installer.set()

    def metered(
        self, supply: UpdateSource, count: Callable[[int], None], check: Callable[[], None]
    ) -> UpdateSource:
        def pause(seconds: float) -> None:
            until = time.monotonic() + seconds
            check()
            while (left := until - time.monotonic()) > 0:
                time.sleep(min(left, 0.1))
                check()

        pace = Pace(lambda: None) if supply.is_a_bundle else self._pace
        return replace(supply, source=Metered(supply.source, count, pace, pause))

    def _rate(self) -> int | None:
        caps = (self._core.settings.bytes_per_second, self._core.journal.state.bytes_per_second)
        return min(filter(None, caps), default=None)
