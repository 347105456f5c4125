"""What a line or zone would have counted, had its release not changed. No I/O.

A door follows the time of day, so the forecast is what it counted at the same time on earlier days.
Days differ, so that is scaled by how busy it was just before the switch.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

MINUTE, QUARTER, HOUR, DAY = 60, 900, 3600, 86_400
DAYS = 7
_EARLIER = range(1, DAYS + 1)
LEAD_SECONDS, LAST_SECONDS = HOUR, 12 * MINUTE  # Before the switch.
FRESH_SECONDS = 2 * HOUR  # After it, for which the time before still says how busy the day is.
ENOUGH = 10  # Parties, from which a rate begins to count for more than the usual.
LEAST_PARTY = 1.5  # People come in parties, so counts vary by more than their number would say.
# How far a door strays from its forecast, as standard deviations of the logarithm.
LEAST_STRAY, USUAL_STRAY, FIRST_DAY_STRAY = 0.1, 0.2, 0.35


class Seen(NamedTuple):
    events: float
    seconds: float


Minutes = Mapping[int, Seen]  # By when each began.
Sums = dict[int, float]


@dataclass(frozen=True)
class Door:
    """One line or zone, for as long as it has been set as it is now."""

    device: str
    name: str
    target: str
    wave: int
    old: Minutes  # The last hours on the old release,
    new: Minutes  # and on the new.
    past: Minutes  # The same hours of earlier days, by the quarter, on the old release.

    def usual_in(self, quarter: int) -> Seen:
        return total(filter(None, (self.past.get(quarter - it * DAY) for it in _EARLIER)))

    def on_day(self, minutes: Minutes, days_ago: int) -> float | None:
        """Returns its count at these times of an earlier day, if most of them were watched."""
        events = seconds = whole = 0.0
        for at, now in minutes.items():
            whole += now.seconds
            then = self.past.get(at // QUARTER * QUARTER - days_ago * DAY)
            if then and then.seconds >= MINUTE:
                events += now.seconds * then.events / then.seconds
                seconds += now.seconds
        return None if seconds < 0.8 * whole else events * whole / (seconds or 1)


class Forecast(NamedTuple):
    seen: float
    usual: float
    last_week: float  # By the same day a week ago, which knows of early closing. Or else `usual`.
    just_before: tuple[float, float]  # The count of the last minutes before, and its forecast.
    party: float
    variance: float  # Of `usual`, as a share of its square.
    has_past: bool


class Waiting:
    """The doors that are still on the old release, which show what the day itself has done."""

    def __init__(self, doors: Sequence[Door]) -> None:
        self._doors = doors
        self._pooled: dict[bool, tuple[Sums, Sums]] = {}
        self.last_minute = max((max(it.old, default=0) for it in doors), default=0)

    def trend(self, lead: Minutes, after: Minutes, *, by_past: bool) -> float | None:
        """Returns their count after the switch, as a share of their forecast, if that is known."""
        if by_past not in self._pooled:
            self._pooled[by_past] = self._pool(by_past)
        before, usual_before, seen, usual = (
            sum(sums[at] for at in side) for side in (lead, after) for sums in self._pooled[by_past]
        )
        if usual < ENOUGH * LEAST_PARTY:
            return None
        return (seen + 1) / (usual * _level(before, usual_before, LEAST_PARTY) + 1)

    def _pool(self, by_past: bool) -> tuple[Sums, Sums]:
        """Returns their count in each minute, and the usual one: on earlier days, or today."""
        seen: Sums = defaultdict(float)
        usual: Sums = defaultdict(float)
        for door in self._doors:
            today = total(door.old.values())
            rates = {
                quarter: door.usual_in(quarter) if by_past else today
                for quarter in {at // QUARTER * QUARTER for at in door.old}
            }
            for at, now in door.old.items():
                if (rate := rates[at // QUARTER * QUARTER]).seconds >= MINUTE:
                    seen[at] += now.events
                    usual[at] += now.seconds * rate.events / rate.seconds
        return seen, usual


def lead_of(door: Door) -> Minutes:
    """Returns the minutes just before the switch."""
    switch = min(door.new)
    return {at: it for at, it in door.old.items() if switch - LEAD_SECONDS <= at <= switch}


def forecast(door: Door, lead: Minutes, after: Minutes) -> Forecast | None:
    """Forecasts the count of the minutes `after`. None if nothing is known to go by."""
    before, (seen, seconds) = total(lead.values()), total(after.values())
    last = {at: it for at, it in lead.items() if at > min(door.new) - LAST_SECONDS}
    lately, party = total(last.values()), _party(lead)
    if not (days := _like_days(door, lead, after, party)):
        if before.seconds < 5 * MINUTE or not before.events:
            return None
        rate, variance = before.events / before.seconds, FIRST_DAY_STRAY**2 + party / before.events
        usual, just_before = seconds * rate, (lately.events, lately.seconds * rate)
        return Forecast(seen, usual, usual, just_before, party, variance, has_past=False)

    earlier, later = (statistics.fmean(side) for side in zip(*days.values(), strict=True))
    level = _level(before.events, earlier, party)
    then, on_that_day = days.get(DAYS, (earlier, later))
    week = on_that_day * _level(before.events, then, party)
    just_before = lately.events, level * statistics.fmean(door.on_day(last, it) or 0 for it in days)
    chance = party / (before.events + ENOUGH * party) + party / (len(days) * later + party)
    variance = _stray(list(days.values()), earlier, later, party) + chance
    return Forecast(seen, later * level, week, just_before, party, variance, has_past=True)


def _like_days(
    door: Door, lead: Minutes, after: Minutes, party: float
) -> dict[int, tuple[float, float]]:
    """Returns the counts at both times on earlier days, by how many days ago.

    A day that began quite otherwise, such as one on which it was closed, says nothing. Nor does one
    that went on otherwise than the same day of last week.
    """
    days, today = {}, total(lead.values()).events
    for ago in _EARLIER:
        earlier, later = door.on_day(lead, ago), door.on_day(after, ago)
        if earlier is not None and later is not None and 0.5 < _level(today, earlier, party) < 2:
            days[ago] = earlier, later
    if DAYS not in days:
        return days
    return {
        ago: it for ago, it in days.items() if 0.5 < _level(it[1], days[DAYS][1], party / 4) < 2
    }


def _stray(
    days: Sequence[tuple[float, float]], earlier: float, later: float, party: float
) -> float:
    """Returns how far such a forecast was out on those days beyond chance, as a variance."""
    squares = 0.0
    for one_earlier, one_later in days:
        due = later * _level(one_earlier, earlier, party)
        squares += math.log((one_later + party) / (due + party)) ** 2
        squares -= party * due / (due + party) ** 2
    return max(LEAST_STRAY**2, (2 * USUAL_STRAY**2 + max(0, squares)) / (len(days) + 1))


def total(parts: Iterable[Seen]) -> Seen:
    events = seconds = 0.0
    for it in parts:
        events, seconds = events + it.events, seconds + it.seconds
    return Seen(events, seconds)


def _level(seen: float, usual: float, party: float) -> float:
    return (seen + ENOUGH * party) / (usual + ENOUGH * party)


def _party(minutes: Minutes) -> float:
    """Estimates the variance of a count over its mean, from one five minutes to the next."""
    fives: dict[int, float] = defaultdict(float)
    for at, it in sorted(minutes.items()):
        fives[at // (5 * MINUTE)] += it.events
    steps = list(pairwise(list(fives.values())[1:-1]))  # The ends are not whole.
    squares, events = sum((a - b) ** 2 for a, b in steps), sum(a + b for a, b in steps)
    return max(LEAST_PARTY, (squares + 2 * ENOUGH) / (events + ENOUGH))
