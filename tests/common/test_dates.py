from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from edgefleet_common.dates import parse_range
from edgefleet_common.errors import InputError

BERLIN = ZoneInfo("Europe/Berlin")
NOW = datetime(2026, 3, 30, 0, 30, tzinfo=BERLIN).timestamp()


def _at(*parts):
    return datetime(*parts, tzinfo=BERLIN).timestamp()


@pytest.mark.parametrize(
    "typed",
    [
        *("2026-03-29", " 2026/3/29 ", "20260329", "29.03.2026", "29/03/2026", "3/29/2026"),
        *("29 March 2026", "Mar 29, 2026", "29-MAR-2026", "March 29th, 2026", "Yesterday"),
    ],
)
def test_a_day_is_taken_whole_even_when_the_clocks_change(typed):
    assert parse_range(typed, typed, NOW, BERLIN) == (_at(2026, 3, 29), _at(2026, 3, 30))


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("2026-03-14 21:30", _at(2026, 3, 14, 21, 30)),
        ("14 Mar 2026, 9:30 PM", _at(2026, 3, 14, 21, 30)),
        ("2026-03-14T20:30:05Z", _at(2026, 3, 14, 21, 30, 5)),
        ("2026-03-14T15:30:05.120-05:00", _at(2026, 3, 14, 21, 30, 5)),
        ("1.2.2026", _at(2026, 2, 1)),
        ("1st August 2026", _at(2026, 8, 1)),
        ("00:10", _at(2026, 3, 30, 0, 10)),
        ("7d", NOW - 7 * 86_400),
        ("2 hours ago", NOW - 7200),
        ("5 minutes", NOW - 300),
    ],
)
def test_a_moment(typed, expected):
    assert parse_range(typed, "", NOW, BERLIN) == (expected, None)


@pytest.mark.parametrize(
    ("since", "until", "cause"),
    [
        ("01/02/2026", None, "two ways"),
        ("2026-02-30", None, "not a date"),
        ("14/03/26", None, "not a date"),
        ("2026", None, "not a date"),
        ("2026-03-14 25:00", None, "not a date"),
        (None, "9999-12-31", "not a date"),
        ("2026-03-15", "2026-03-14", "ends before it begins"),
    ],
)
def test_a_doubtful_range_is_refused(since, until, cause):
    with pytest.raises(InputError, match=cause):
        parse_range(since, until, NOW, BERLIN)
