"""Dates and times as people type them. A date that can be read in two ways is refused."""

import re
from datetime import datetime, timedelta, tzinfo

from edgefleet_common.errors import InputError
from edgefleet_common.units import parse_seconds

_MONTHS = "january february march april may june july august september october november december"
_CLOCK = re.compile(
    r"(?:^|[ t])(\d\d?):(\d\d)(?::(\d\d)(?:\.\d+)?)? ?([ap]m)? ?(z|utc|[+-][\d:]+)?$"
)
_DAYS_AGO = {"": 0, "today": 0, "yesterday": 1}


def parse_range(
    since: str | None, until: str | None, now: float, zone: tzinfo | None = None
) -> tuple[float | None, float | None]:
    """Parses a range of dates into seconds since 1970.

    It takes in all of the day, minute or second that `until` names.
    """
    start = _span(since, now, zone)[0] if since and since.strip() else None
    end = _span(until, now, zone)[1] if until and until.strip() else None
    if start is not None and end is not None and end <= start:
        raise InputError(f"The range ends before it begins: {until} is earlier than {since}.")
    return start, end


def _span(typed: str, now: float, zone: tzinfo | None) -> tuple[float, float]:
    text = " ".join(typed.lower().replace(",", " ").split())
    if ago := re.fullmatch(r"([\d.]+ ?(?:min|[smhdw]))(?:econd|ute|our|ay|eek)?s?(?: ago)?", text):
        return (at := now - parse_seconds(ago[1])), at
    clock = _CLOCK.search(text)
    try:
        start = _day(text[: clock.start()] if clock else text, typed, now, zone)
        length = timedelta(days=1)
        if clock:
            start, length = _at(start, clock), timedelta(seconds=1 if clock[3] else 60)
        return start.timestamp(), (start + length).timestamp()
    except InputError:
        raise
    except (ValueError, OverflowError):
        advice = "Write 2026-03-14, 2026-03-14 09:30, today or 7d."
        raise InputError(f"{typed!r} is not a date. {advice}") from None


def _day(text: str, typed: str, now: float, zone: tzinfo | None) -> datetime:
    if text in _DAYS_AGO:
        day = datetime.fromtimestamp(now, zone) - timedelta(days=_DAYS_AGO[text])
        return datetime(day.year, day.month, day.day, tzinfo=zone)
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text)
    first, second, third = re.split(r"[ ./-]+", re.sub(r"(?<=\d)(st|nd|rd|th)", "", text))
    if len(first) == 4 and first.isdigit():
        return datetime(int(first), _month(second), int(third), tzinfo=zone)
    if len(third) != 4:
        raise ValueError
    if first.isdigit() and second.isdigit() and "." not in text:  # With dots, the day is first.
        if int(first) != int(second) and max(int(first), int(second)) <= 12:
            raise InputError(f"{typed!r} can be read in two ways. Write it as YEAR-MONTH-DAY.")
        first, second = sorted((first, second), key=int, reverse=True)
    elif not first.isdigit():
        first, second = second, first
    return datetime(int(third), _month(second), int(first), tzinfo=zone)


def _month(text: str) -> int:
    named = [len(text) >= 3 and it.startswith(text) for it in _MONTHS.split()]
    return named.index(True) + 1 if any(named) else int(text)


def _at(day: datetime, clock: re.Match[str]) -> datetime:
    hour, offset = int(clock[1]), clock[5]
    if clock[4] and hour <= 12:
        hour = hour % 12 + 12 * (clock[4] == "pm")
    zone = day.tzinfo
    if offset:
        zone = datetime.strptime("Z" if offset.isalpha() else offset.ljust(5, "0"), "%z").tzinfo
    return day.replace(hour=hour, minute=int(clock[2]), second=int(clock[3] or 0), tzinfo=zone)
