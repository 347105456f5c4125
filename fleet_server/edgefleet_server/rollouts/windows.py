"""Maintenance windows, such as `22:00-04:00` or `sat,sun 1:00-5:00`, in a site's own time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

from edgefleet_common.errors import InputError

TIMEZONE_LABEL = "timezone"
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_WINDOW = re.compile(r"([a-z, -]*)(\d\d?)[:.](\d\d) ?- ?(\d\d?)[:.](\d\d)")


@dataclass(frozen=True)
class Window:
    days: frozenset[int]  # On which it opens. It may run on past midnight.
    opens: int  # In minutes of the day.
    closes: int

    def holds(self, local: datetime) -> bool:
        minute, day = local.hour * 60 + local.minute, local.weekday()
        if self.opens < self.closes:
            return day in self.days and self.opens <= minute < self.closes
        tail = (day - 1) % 7 in self.days and minute < self.closes
        return tail or (day in self.days and minute >= self.opens)


def parse_window(text: str) -> Window:
    match = _WINDOW.fullmatch(text.strip().lower().replace("\N{EN DASH}", "-"))
    try:
        if match is None or max(int(match[3]), int(match[5])) > 59:
            raise ValueError
        opens, closes = (int(match[at]) * 60 + int(match[at + 1]) for at in (2, 4))
        if opens >= 1440 or closes > 1440 or opens == closes:
            raise ValueError
        return Window(_days(match[1]), opens, closes)
    except ValueError:
        raise InputError(
            f"{text!r} is not a window, such as 22:00-04:00 or 'mon-fri 1:00-5:00'."
        ) from None


def zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InputError(f"{name!r} is not a time zone, such as Africa/Nairobi.") from None


def why_closed(windows: Sequence[str], timezone: str, now: float) -> str | None:
    if not windows:
        return None
    try:
        local = datetime.fromtimestamp(now, zone(timezone))
    except InputError as error:
        return f"Its {TIMEZONE_LABEL} label is wrong: {error}"
    if any(parse_window(text).holds(local) for text in windows):
        return None
    return f"It waits for a maintenance window: {'; '.join(windows)} in {timezone}."


def _days(text: str) -> frozenset[int]:
    days: set[int] = set()
    for part in re.sub(r" ?- ?", "-", text).replace(",", " ").split():
        first, *last = (_day(word) for word in part.split("-", 1))
        days |= {(first + step) % 7 for step in range(((last or [first])[0] - first) % 7 + 1)}
    return frozenset(days or range(7))


def _day(word: str) -> int:
    return [len(word) > 1 and day.startswith(word) for day in _DAYS].index(True)
