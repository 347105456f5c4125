"""Limits failed logins, and writes them to the audit log.

Anyone can fail to log in, so that must not hold up other writers. Failures are written together, a
few seconds later. The throttle bounds how many there can be.
"""

import logging
import threading

from edgefleet_server.errors import StoreError, ThrottledError
from edgefleet_server.fleet import Fleet
from edgefleet_server.store.tables.access import AuditEntry

log = logging.getLogger(__name__)

DELAY_SECONDS = 5

WINDOW_SECONDS = 300
FOR_A_NAME, FOR_AN_ADDRESS = 5, 30


class FailedLogins:
    """Holds failed logins until they are written."""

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
        """Writes the waiting failures now. If the database is away, they wait for the next time."""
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


class Throttle:
    """Slows the guessing of passwords. No I/O: the time arrives as an argument."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tries: list[tuple[float, str, str]] = []

    def begin(self, name: str, address: str, now: float) -> None:
        """Counts a login as failed until `succeed`, so that tries at the same moment all count."""
        with self._lock:
            self._tries = [it for it in self._tries if abs(now - it[0]) < WINDOW_SECONDS]
            by_name = sum(it[1] == name for it in self._tries)
            if (
                by_name >= FOR_A_NAME
                or sum(it[2] == address for it in self._tries) >= FOR_AN_ADDRESS
            ):
                raise ThrottledError("Too many logins have failed. Try again in five minutes.")
            self._tries.append((now, name, address))

    def succeed(self, name: str) -> None:
        with self._lock:
            self._tries = [it for it in self._tries if it[1] != name]
