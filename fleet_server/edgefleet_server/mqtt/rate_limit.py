"""Limits the rate of each device's messages. No I/O: the time arrives as an argument.

A message that is dropped costs as much as one that is taken. An agent slows down when it gets no
answer, and so recovers. Only one that does not runs up enough debt to count as a flood.
"""

from enum import Enum, auto

PER_SECOND, BURST, FLOOD = 30, 300, 3000  # In small messages.


class Verdict(Enum):
    TAKE = auto()
    DROP = auto()
    FLOOD = auto()


class RateLimiter:
    def __init__(self, bytes_that_count_as_one: int = 2048) -> None:
        self._unit = bytes_that_count_as_one
        self._balances: dict[str, tuple[float, float]] = {}

    def charge(self, device: str, size: int, now: float) -> Verdict:
        balance, then = self._balances.get(device, (BURST, now))
        balance = min(BURST, balance + PER_SECOND * (now - then))
        balance -= 1 + size / self._unit
        self._balances[device] = max(balance, -FLOOD), now
        return Verdict.TAKE if balance >= 0 else Verdict.DROP if balance > -FLOOD else Verdict.FLOOD
