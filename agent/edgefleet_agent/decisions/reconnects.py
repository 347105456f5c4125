"""Decides what a device does between connections: which broker, how soon, and whether to renew."""

from collections.abc import Sequence

from edgefleet_agent.decisions.conversation import Ending
from edgefleet_ota.mqtt import retry_delay

CLONE_PAUSE_SECONDS = 6 * 3600
RENEW_AGAIN_SECONDS = 3600
FAILURES_BEFORE_RENEWING = 5
TIMEOUTS_BETWEEN_RENEWALS = 40  # About five minutes.
STABLE_SECONDS = 10  # A connection that ends sooner does not reset the back-off.


def brokers_to_try(listed: Sequence[str], last: str | None) -> list[str]:
    """The last that worked goes first, because behind a firewall each of the others times out."""
    return list(dict.fromkeys(filter(None, (last if last in listed else None, *listed, last))))


class Reconnects:
    def __init__(self, timeout_seconds: float) -> None:
        self._timeout = timeout_seconds
        self._failures = 0
        self._renew_unasked_after = 0.0
        self.renew_after = 0.0  # Until then, the server's requests to renew are ignored.

    def ended(self, ending: Ending, seconds: float) -> None:
        """Note a round of the brokers that lasted so long."""
        was_stable = ending.answered and seconds > STABLE_SECONDS
        self._failures = 0 if was_stable else self._failures + 1

    def should_renew(self, ending: Ending, now: float) -> bool:
        """Whether to renew the certificate over HTTPS, asked or not.

        A broker that refuses an expired certificate looks like one that is down. But one that only
        restarts must not send its whole fleet to the enrolment port.
        """
        if ending.renew:  # If only the broker can be reached, stay on it for a while.
            self.renew_after = now + RENEW_AGAIN_SECONDS
            return True
        is_cut_off = not ending.answered and self._failures >= FAILURES_BEFORE_RENEWING
        return is_cut_off and now >= self._renew_unasked_after

    def renewal_answered(self, now: float) -> None:
        self._renew_unasked_after = now + TIMEOUTS_BETWEEN_RENEWALS * self._timeout

    def reset(self) -> None:
        """The certificate or the root is new, so connecting is worth another try at once."""
        self._failures = 0

    def delay(self, heartbeat_seconds: float, *, metered: bool) -> float:
        # On a metered link, a handshake every minute would cost megabytes a day.
        longest = max(60, 2 * heartbeat_seconds) if metered else 60
        return retry_delay(self._failures, self._timeout / 8, longest)
