"""The gate on what the cameras' lines and zones count.

One shop may close early on any day, so one device counts for only so much. A whole fleet may be
quiet on a holiday, so a fall must be one that the waiting devices and last week do not share.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from edgefleet_server.domain import doors
from edgefleet_server.domain.doors import ENOUGH, FRESH_SECONDS, HOUR, Door, Forecast, Waiting
from edgefleet_server.domain.plan import Finding, Outcome
from edgefleet_server.rollouts.gates.cohort import Cohort, Doors

BAD_FALL = 4 / 3  # Times the threshold. By default, it looks for a release that halves a count.
CONVINCING = math.log(200)  # Less than other gates ask, as a forecast allows for so much already.
MOST_FROM_ONE = 0.85 * CONVINCING
ALONE_SECONDS = HOUR / 2  # A fall that lasts this long on the only device counts in full.
PATIENCE_SECONDS = HOUR
FEWEST_PARTIES = 3
CLEARED = -math.log(10)


class _Case(NamedTuple):
    door: Door
    forecast: Forecast
    trend: float | None
    seconds: float
    is_telling: bool  # Something could show that the day itself has not gone quiet.


def counts(cohort: Cohort, limit: float) -> Finding:
    if not (cases := list(_cases(cohort.doors, cohort.target))):
        why = "No line or zone has counts from both before and after the switch."
        return cohort.not_judged("counts", why)
    expected = _expected(cases)
    seen, due = sum(it.forecast.seen for it in cases), sum(expected)
    parties = sum(it / case.forecast.party for it, case in zip(expected, cases, strict=True))
    if parties < FEWEST_PARTIES:
        return cohort.not_judged("counts", "Its lines and zones are too quiet at this time.")

    ratios = [_evidence(*it, BAD_FALL * limit) for it in zip(cases, expected, strict=True)]
    evidence, fall = _together(cases, ratios), due / max(seen, 1)
    telling = [
        it if case.is_telling else min(it, 0) for it, case in zip(ratios, cases, strict=True)
    ]
    sentence = f"On {cohort.target} it counted {seen:,.0f}, where {due:,.0f} were expected."
    wave = max(it.door.wave for it in cases)
    began = min(min(it.door.new) for it in cases if it.door.wave == wave)
    outcome: Outcome
    if fall > limit and _together(cases, telling) > CONVINCING:
        worst = cases[ratios.index(max(ratios))].door
        outcome, more = "fail", f"The clearest fall is at {worst.name} on {worst.device}."
    elif evidence > 0 and cohort.doors.now - began < PATIENCE_SECONDS:
        outcome, more = "wait", "More counts must settle it."
    elif _is_cleared(cases, limit):
        outcome, more = "pass", ""
    else:
        outcome, more = "not judged", "That is too little to tell a bad release from a quiet time."
    said = f"{sentence} {more}".strip()
    return Finding("counts", cohort.target, outcome, said, fall, limit, int(seen))


def _cases(everyone: Doors, target: str) -> Iterator[_Case]:
    @cache
    def waiting_behind(wave: int) -> Waiting:
        return Waiting([*everyone.waiting, *(it for it in everyone.updated if it.wave > wave)])

    for door in (it for it in everyone.updated if it.target == target):
        lead, waiting = doors.lead_of(door), waiting_behind(door.wave)
        after = {at: it for at, it in door.new.items() if at <= waiting.last_minute}
        found = doors.forecast(door, lead, after) if after else None
        trend = waiting.trend(lead, after, by_past=True) if found and found.has_past else None
        if trend is None:  # Only the time before the switch says how busy the day is.
            fresh = max(lead, default=0) + FRESH_SECONDS
            after = {at: it for at, it in door.new.items() if at < fresh}
            found = doors.forecast(door, lead, after) if after else None
            trend = waiting.trend(lead, after, by_past=bool(found and found.has_past))
        if found:
            was_busy = doors.total(lead.values()).events >= ENOUGH * found.party
            is_telling = trend is not None or (found.has_past and was_busy)
            yield _Case(door, found, trend, doors.total(after.values()).seconds, is_telling)


def _expected(cases: Sequence[_Case]) -> list[float]:
    """Returns each forecast, less the largest fall that something else explains."""
    party = statistics.fmean(it.forecast.party for it in cases)

    def share(pairs: Iterable[tuple[float, float]]) -> float:
        """It errs upwards, or chance alone would explain part of every fall."""
        seen, usual = map(sum, zip(*pairs, strict=True))
        return (seen + 1.5 * math.sqrt(party * seen) + party) / (usual + party)

    week = share((it.forecast.last_week, it.forecast.usual) for it in cases)
    already = {
        wave: share(it.forecast.just_before for it in cases if it.door.wave == wave)
        for wave in {it.door.wave for it in cases}
    }
    expected = []
    for it in cases:
        trend = it.trend or 1
        least = min(week, already[it.door.wave], trend)
        # A rise elsewhere may be a crowd at one door, so only some of it is expected here.
        expected.append(it.forecast.usual * (least if least < 1 else math.sqrt(trend)))
    return expected


def _is_cleared(cases: Sequence[_Case], limit: float) -> bool:
    """Whether the counts show that there was no fall, and not only that one may have a cause."""
    expected = [it.forecast.usual * (it.trend or 1) for it in cases]
    ratios = [_evidence(*it, BAD_FALL * limit) for it in zip(cases, expected, strict=True)]
    seen = sum(it.forecast.seen for it in cases)
    return _together(cases, ratios) < CLEARED and sum(expected) < seen * limit


def _evidence(case: _Case, expected: float, fall: float) -> float:
    """Returns the log of how much better that fall explains a count, by the negative binomial."""
    seen, due = case.forecast.seen / case.forecast.party, expected / case.forecast.party
    shape = 1 / case.forecast.variance
    return (seen + shape) * math.log((due + shape) / (due / fall + shape)) - seen * math.log(fall)


def _together(cases: Sequence[_Case], ratios: Sequence[float]) -> float:
    by_device: dict[str, float] = defaultdict(float)
    for case, ratio in zip(cases, ratios, strict=True):
        by_device[case.door.device] += ratio
    has_lasted = all(it.forecast.has_past and it.seconds >= ALONE_SECONDS for it in cases)
    most = math.inf if len(by_device) == 1 and has_lasted else MOST_FROM_ONE
    return sum(max(-most, min(it, most)) for it in by_device.values())
