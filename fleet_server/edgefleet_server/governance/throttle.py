"""Slows the guessing of passwords. No I/O: the time arrives as an argument."""

import threading

from edgefleet_server.errors import ThrottledError

WINDOW_SECONDS = 300
FOR_A_NAME, FOR_AN_ADDRESS = 5, 30


class Throttle:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tries: list[tuple[float, str, str]] = []

    def begin(self, name: str, address: str, now: float) -> None:
        """A try counts as failed until `succeed`, so that tries at the same moment all count."""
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
