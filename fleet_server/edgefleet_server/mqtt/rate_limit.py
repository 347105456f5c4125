"""Limits the rate of each device's messages. No I/O: the time arrives as an argument.

A message that is dropped costs as much as one that is taken. An agent slows down when it gets no
answer, and so recovers. Only one that does not runs up enough debt to count as a flood.
"""

from enum import Enum, auto

PER_SECOND, BURST, FLOOD = 30, 300, 3000  # In small messages.
BYTES_THAT_COUNT_AS_ONE = 2048


class Verdict(Enum):
    TAKE = auto()
    DROP = auto()
    FLOOD = auto()


class RateLimiter:
    def __init__(self) -> None:
        self._balances: dict[str, tuple[float, float]] = {}

    def charge(self, device: str, size: int, now: float) -> Verdict:
        balance, then = self._balances.get(device, (BURST, now))
        balance = min(BURST, balance + PER_SECOND * (now - then))
        balance -= 1 + size / BYTES_THAT_COUNT_AS_ONE
        self._balances[device] = max(balance, -FLOOD), now
        return Verdict.TAKE if balance >= 0 else Verdict.DROP if balance > -FLOOD else Verdict.FLOOD
