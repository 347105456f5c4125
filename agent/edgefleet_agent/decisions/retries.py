"""Spaces out the tries at something that keeps failing."""

import time

from edgefleet_ota.mqtt import retry_delay


class Retries:
    def __init__(self) -> None:
        self.failures, self._when = 0, 0.0

    @property
    def are_due(self) -> bool:
        return time.monotonic() >= self._when

    def put_off(self, longest: float = 300) -> None:
        self._when = time.monotonic() + retry_delay(self.failures, 2, longest)
        self.failures += 1
