"""Judges a serving release from what the device has seen of it. No I/O."""

from edgefleet_agent.serving.tally import Health
from edgefleet_ota.assignment import Limits
from edgefleet_ota.messages import Problem
from edgefleet_ota.telemetry import percentile

# A release that has passed its trial has earned more patience.
TRIAL_CRASHES, LATER_CRASHES = 3, 6
TRIAL_ERROR_SHARE, LATER_ERROR_SHARE = 0.02, 0.5
TRIAL_ERRORS, LATER_ERRORS = 3, 20
FEWEST_FOR_A_PERCENTILE = 20


def find_fault(seen: Health, limits: Limits, *, on_trial: bool) -> Problem | None:
    crashes, errors, share = (
        (TRIAL_CRASHES, TRIAL_ERRORS, TRIAL_ERROR_SHARE)
        if on_trial
        else (LATER_CRASHES, LATER_ERRORS, LATER_ERROR_SHARE)
    )
    last = seen.last_trouble[:300]
    if seen.crashes >= crashes:
        return Problem("crashed", f"Its worker crashed or hung {seen.crashes} times. {last}")
    if seen.errors >= errors and seen.errors > share * seen.requests:
        return Problem("errors", f"It failed {seen.errors} of {seen.requests} requests. {last}")
    if on_trial and sum(seen.latency.values()) >= FEWEST_FOR_A_PERCENTILE:
        return too_slow(percentile(seen.latency, 0.95), limits)
    return None


def too_slow(milliseconds: float | None, limits: Limits) -> Problem | None:
    if milliseconds and limits.latency_ms and milliseconds > limits.latency_ms:
        message = f"It takes {milliseconds:.1f} ms, and the limit is {limits.latency_ms:g} ms."
        return Problem("too_slow", message)
    return None


def too_large(used: int, room: int, limits: Limits) -> Problem | None:
    limit = min(limits.memory_bytes or room, room)
    if used > limit:
        message = f"It uses {used / 1e6:.0f} MB of memory, and the limit is {limit / 1e6:.0f} MB."
        return Problem("too_much_memory", message)
    return None


def trial_is_over(seen: Health, limits: Limits, now: float) -> bool:
    """A release that nobody has asked anything has shown nothing, however long it has run."""
    return now - seen.since >= limits.trial_seconds and seen.requests >= limits.trial_requests
