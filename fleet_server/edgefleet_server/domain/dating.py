"""Puts a device's minutes on the server's clock, whatever the device's own says. No I/O.

They move by whole minutes, and by the same number for as long as that fits. So a steady clock,
right or wrong, never has two of its minutes counted as one.
"""

from typing import NamedTuple

from edgefleet_ota.counts import MINUTE, CameraReport

SLACK_SECONDS = 50  # A report may wait in a queue, and that must not move its minutes.
STEP_SECONDS = 10  # A clock that was set back by less has only been corrected.


class Dating(NamedTuple):
    shift: int  # From the device's clock to the server's.
    through: float  # When its latest report was made, by the server's clock.


def date(known: Dating, report: CameraReport, at: float, sent: float, *, is_guess: bool) -> Dating:
    """Dates a report that left the device at `sent`, and by its age was made `at`.

    The age `is_guess` if the agent has restarted since, as its clock may then have been set or
    lost. What fits no clock follows the report before it, so its counts keep their order and sum.
    """
    by_age = _in_minutes(at - report.clock)
    if not is_guess:
        steady = (it for it in (known.shift, 0) if abs(report.clock + it - at) <= SLACK_SECONDS)
        shift = next(steady, by_age)
    else:
        earliest = known.through - STEP_SECONDS
        has_gone_back = report.clock + known.shift < earliest
        choices = (known.shift, 0, *[by_age] * (not has_gone_back))
        fitting = (it for it in choices if earliest <= report.clock + it <= sent + MINUTE)
        began = min((it.start for it in report.series), default=report.clock)
        shift = next(fitting, _in_minutes((known.through // MINUTE + 1) * MINUTE - began))
    return Dating(shift, min(report.clock + shift, sent))


def _in_minutes(seconds: float) -> int:
    return round(seconds / MINUTE) * MINUTE
