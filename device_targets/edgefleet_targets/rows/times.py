"""Puts the rows of a series in the order of their times, as people and loggers write those."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from itertools import pairwise

from edgefleet_targets.rows.spec import plain_name

NAMES = re.compile(r"(date|time)(time|stamp)?(utc|s|ms)?|ts|epoch")
MOSTLY = 2  # Times as many steps one way as the other. A shuffled table has as many of each.
_MOMENT = re.compile(
    r"(?:(\d{1,4})([-./])(\d\d?)\2(\d{1,4}))?[T, ]*"
    r"(?:(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([AP]M)? ?(?:Z|UTC|([+-])(\d\d):?(\d\d)?)?)?",
    re.IGNORECASE,
)


def is_time(name: str) -> bool:
    return bool(NAMES.fullmatch(plain_name(name)))


def is_moment(text: str) -> bool:
    """Whether it is written as a date, a time of day or both."""
    return any(map(str.isdigit, text)) and bool(_MOMENT.fullmatch(text))


def oldest_first(columns: Sequence[Sequence[str]]) -> Sequence[int] | None:
    """The places of the rows. The first column counts most. None if their order does not show.

    A log that runs one way is only turned, because its clock may step back: at midnight, at the
    end of summer time, or for another run. Where 01/02 may be either month, both must agree.
    """
    readings = [[_times(it, day_first) for it in columns] for day_first in (True, False)]
    most = max(sum(map(bool, it)) for it in readings)
    first, *others = (
        _order(list(zip(*filter(None, it), strict=True)))
        for it in readings
        if sum(map(bool, it)) == most
    )
    return first if most and all(it == first for it in others) else None


def _order(times: Sequence[tuple[float, ...]]) -> list[int]:
    later, earlier = (sum(a < b for a, b in pairwise(it)) for it in (times, times[::-1]))
    places = list(range(len(times)))
    if later >= MOSTLY * earlier:
        return places
    return places[::-1] if earlier >= MOSTLY * later else sorted(places, key=times.__getitem__)


def _times(cells: Sequence[str], day_first: bool) -> list[float]:
    with suppress(ValueError):
        return [_seconds(it.replace(",", ".").replace(". ", " "), day_first) for it in cells]
    return []


def _seconds(text: str, day_first: bool) -> float:
    if not text or not (found := _MOMENT.fullmatch(text)):
        return float(text)
    a, mark, b, c, hour, minute, second, half, sign, zone_hours, zone_minutes = found.groups("0")
    days = 0
    if found[1]:
        written = (a, b, c) if len(a) == 4 else (c, b, a) if day_first or mark == "." else (c, a, b)
        days = date(*map(int, written)).toordinal()
    hours = int(hour) % 12 + 12 * (half.upper() == "PM") if found[8] else int(hour)
    zone = (60 * int(zone_hours) + int(zone_minutes)) * (-1 if sign == "-" else 1)
    return 60 * (60 * (24 * days + hours) + int(minute) - zone) + float(second)
