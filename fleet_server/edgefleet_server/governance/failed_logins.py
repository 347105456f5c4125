"""Failed logins on their way to the audit log.

Anyone can fail to log in, so that must not take a turn at writing. They are written together, a
few seconds later. The throttle bounds how many there can be.
"""

import logging
import threading

from edgefleet_server.errors import StoreError
from edgefleet_server.fleet import Fleet
from edgefleet_server.store.tables.access import AuditEntry

log = logging.getLogger(__name__)

DELAY_SECONDS = 5


class FailedLogins:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._lock = fleet, threading.Lock()
        self._waiting: list[tuple[float, str, str]] = []
        self._timer: threading.Timer | None = None

    def note(self, name: str, address: str) -> None:
        with self._lock:
            self._waiting.append((self._fleet.clock(), name, address))
            if self._timer is None:
                self._timer = threading.Timer(DELAY_SECONDS, self.write)
                self._timer.daemon = True
                self._timer.start()

    def write(self) -> None:
        """Those that wait, now. If the database is away, they wait for the next."""
        with self._lock:
            if self._timer:
                self._timer.cancel()
            waiting, self._waiting, self._timer = self._waiting, [], None
        if not waiting:
            return
        try:
            with self._fleet.write() as work:
                for at, name, address in waiting:
                    work.db.add(AuditEntry(at=at, who=name, action="failed_login", subject=address))
        except StoreError as error:
            log.warning("%s", error)
            with self._lock:
                self._waiting[:0] = waiting
