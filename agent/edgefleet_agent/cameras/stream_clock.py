"""Times a camera's frames by their own stamps, since a network delivers them in bursts. No I/O."""

MOST_APART = 2.0  # Seconds between the two clocks. Past that, the stamps have jumped.
PULL = 0.02  # The share of their difference that each frame takes away.


class StreamClock:
    """Stays near the monotonic clock, but steps as the stream does, and never goes back."""

    def __init__(self) -> None:
        self._last: tuple[float, float] | None = None  # A stamp, and the time that it got.

    def time_of(self, stamp: float | None, arrived: float) -> float:
        if stamp is None:
            return arrived
        before, then = self._last or (stamp, arrived)
        expected = then + stamp - before
        is_sound = stamp > before and abs(arrived - expected) < MOST_APART
        now = max(then, expected + PULL * (arrived - expected) if is_sound else arrived)
        self._last = stamp, now
        return now
