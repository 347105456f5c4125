"""Gives each install its fetcher. All downloads from the server share one cap on bandwidth."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from edgefleet_agent.state.events import Events
from edgefleet_agent.state.identity import Keystore
from edgefleet_agent.state.slots import Slots
from edgefleet_agent.threads import Check
from edgefleet_agent.update.fetcher import Fetcher, UpdateSource
from edgefleet_ota.errors import TransferError
from edgefleet_ota.messages import Installed
from edgefleet_ota.transfer.source import Metered, RateLimit


class _Offline:
    def stream(self, name: str, offset: int = 0) -> Iterator[bytes]:
        raise TransferError("It is waiting for the server, or for an offline bundle.")


OFFLINE = UpdateSource(_Offline(), lambda trust, source: 0)


class Downloader:
    def __init__(
        self,
        slots: Slots,
        keystore: Keystore,
        limit: RateLimit,
        wake_installers: Callable[[], None],
        events: Events,
    ) -> None:
        self._slots, self._keystore, self._limit = slots, keystore, limit
        self.wake_installers = wake_installers
        self.server = OFFLINE
        self._events, self._last_replay = events, ""

    def set_server(self, server: UpdateSource) -> None:
        """The link calls this when it connects, and with OFFLINE when it loses the connection."""
        self.server = server
        self.wake_installers()

    def fetcher(
        self,
        name: str,
        held: Sequence[Installed],
        source: UpdateSource,
        count: Callable[[int], None],
        check: Check,
    ) -> Fetcher:
        """A fetcher that tells `count` of each chunk's size, and stops when `check` raises."""

        def pause(seconds: float) -> None:
            until = time.monotonic() + seconds
            check()
            while (left := until - time.monotonic()) > 0:
                time.sleep(min(left, 0.1))
                check()

        limit = RateLimit(lambda: None) if source.is_a_bundle else self._limit
        metered = replace(source, objects=Metered(source.objects, count, limit, pause))
        return Fetcher(self._slots, self._keystore, name, held, metered, self._report_replay)

    def _report_replay(self, detail: str) -> None:
        """Once, however often an install tries again."""
        if detail != self._last_replay:
            self._last_replay = detail
            self._events.report(
                "metadata_replayed",
                f"It was offered older metadata than it holds, and kept its own: {detail}. "
                "Somebody repeats old messages, or the server's data was put back without "
                "`edgefleet restore`.",
            )
