"""Counts as the server dates, keeps and gives them."""

import csv
import io
import time

import pytest

from edgefleet_common.errors import InputError
from edgefleet_server.monitoring import retention, rule_counts
from edgefleet_server.queries import count_search
from edgefleet_server.queries.count_search import CountFilter
from tests.support.counts import backdate, let_pass, record, report, send, tell_counts
from tests.support.processes import OPERATOR, call

HOUR, DAY = 3600, 86_400


@pytest.fixture
def now(paper):
    """The start of this minute, on a server with a device that enrolled long ago."""
    paper.enrol("a")
    backdate(paper.fleet, "a", 500 * DAY)
    return int(paper.fleet.clock() // 60 * 60)


def _stored(paper, now, step=60):
    """Each row's start, as seconds before `now`, its length and its count."""
    with paper.fleet.read() as work:
        rows = count_search.matching(work, ["a"], CountFilter(0, now + 999 * DAY, step))
    return [(now - it.time, it.seconds, it.count) for it in rows if it.kind == "right"]


def test_a_minute_that_was_not_watched_is_a_gap_and_a_repeat_counts_once(paper, now):
    first = record(body := report(now - 300, [2, None, 0, 1]), paper.fleet.clock() - body.clock)
    assert [send(paper.fleet, "a", first) for _ in range(2)] == [1, 0]
    tell_counts(paper.fleet, "a", report(now - 120, [3]))
    assert _stored(paper, now) == [(300, 60, 2), (180, 60, 0), (120, 60, 4)]


@pytest.mark.parametrize("wrong_by", [0, -56 * 365 * DAY + 30, 9 * 365 * DAY + 29])
def test_a_wrong_clock_and_a_late_message_neither_merge_minutes_nor_part_them(paper, now, wrong_by):
    own = (now + wrong_by) // 60 * 60 - HOUR
    for minute in range(8):
        body = report(own + 60 * minute, [minute + 1])
        age = paper.fleet.clock() - (body.clock - wrong_by) - 15 * (minute % 2)
        send(paper.fleet, "a", record(body, age))
    ago, _, counts = zip(*_stored(paper, now), strict=True)
    assert counts == tuple(range(1, 9))
    assert (abs(ago[0] - HOUR) <= 60, ago[0] - ago[-1]) == (True, 7 * 60)


def test_counts_from_before_a_board_lost_its_clock_keep_their_order_and_are_not_piled_up(
    paper, now
):
    tell_counts(paper.fleet, "a", report(now - 10 * HOUR, [1]))
    # Offline: an hour later by a right clock, and then in two runs that each began in 1970.
    bodies = [report(now - 9 * HOUR, [2]), report(0, [3]), report(60, [4]), report(0, [5])]
    send(paper.fleet, "a", *(record(it, max(0, 200 - it.clock), restarted=True) for it in bodies))
    send(paper.fleet, "a", record(report(180, [6]), 0))
    ago, _, counts = zip(*_stored(paper, now), strict=True)
    assert counts == (1, 2, 3, 4, 5, 6)
    assert (ago[:2], ago[4] > 8 * HOUR, abs(ago[5]) <= 60) == ((10 * HOUR, 9 * HOUR), True, True)


def test_old_counts_grow_coarser_and_keep_their_sum_until_they_go(paper, now):
    day = now // DAY * DAY
    ages = (450, 100, 20, 3, 1)
    tell_counts(paper.fleet, "a", *(report(day - it * DAY, [1] * 30) for it in ages))
    kept = [it[1:] for it in _stored(paper, now)]
    assert kept == [(DAY, 30), (HOUR, 30), (900, 15), (900, 15), *[(60, 1)] * 30]
    let_pass(paper.fleet, 320 * DAY)
    list(retention.compact(paper.fleet))
    assert _stored(paper, day) == [(it * DAY, DAY, 30) for it in (20, 3, 1)]


def test_counts_that_a_server_dated_while_its_clock_was_ahead_move_back(paper, now):
    clock = paper.fleet.timekeeper.system_clock
    paper.fleet.timekeeper.system_clock = lambda: clock() + 300 * DAY
    send(paper.fleet, "a", record(body := report(now - 60, [7]), clock() - body.clock))
    paper.fleet.timekeeper.system_clock = clock
    list(retention.move_back(paper.fleet, now + 299 * DAY, 300 * DAY))
    assert _stored(paper, now) == [(60, 60, 7)]


def test_a_device_cannot_invent_series_without_end(paper, now, monkeypatch):
    monkeypatch.setattr(rule_counts, "MAX_SERIES_A_DAY", 6)
    names = ["a", "b", "c", "d", "a"]
    tell_counts(paper.fleet, "a", *(report(now - 60, [1], rule=it) for it in names))
    assert [it[2] for it in _stored(paper, now)] == [2, 1, 1]


def test_the_client_chooses_devices_steps_and_csv(site, monkeypatch):
    hour = int(site.server.fleet.clock() // HOUR - 2) * HOUR
    for name in ("north", "south"):
        site.enrol(name, {"side": name})
        backdate(site.server.fleet, name, DAY)
        reports = report(hour, [1] * 20), report(hour + 1200, [2, None], version="2")
        tell_counts(site.server.fleet, name, *reports)
    wanted = {"select": {"side": "north"}, "since": hour + 5, "step": 900}
    rows = [it for it in site.client.counts(**wanted) if it["kind"] == "right"]
    seen = [(it["time"] - hour, it["version"], it["count"], it["watched_seconds"]) for it in rows]
    assert seen == [(0, "1", 15, 900), (900, "1", 5, 300), (900, "2", 2, 60)]
    table = list(csv.DictReader(io.StringIO(site.client.counts_csv(**wanted))))
    assert [(it["device"], it["count"]) for it in table[:2]] == [("north", "0"), ("north", "15")]
    assert table[0]["time"].endswith(":00:00Z")
    assert site.client.counts() == site.client.counts(since=hour, rule="other") == []
    assert len(site.client.counts(since=hour)) == 2 * 2 * 21
    monkeypatch.setattr(count_search, "MAX_ROWS", 83)
    for bad, cause in (
        ({"since": hour}, "longer step"),
        ({"step": 7}, "A step is"),
        ({"since": hour, "until": hour - 1}, "ends before"),
        ({"device": "west"}, "no device"),
    ):
        with pytest.raises(InputError, match=cause):
            site.client.counts(**bad)


@pytest.mark.slow
def test_sums_say_when_they_cover_more_than_was_asked(site):
    site.enrol("a")
    backdate(fleet := site.server.fleet, "a", 500 * DAY)
    day = int(fleet.clock() // DAY - 100) * DAY
    tell_counts(fleet, "a", report(day, [1]), report(day + DAY + 20 * HOUR, [1]))
    env = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}
    date = time.strftime("%Y-%m-%d", time.gmtime(day))
    for zone, is_wider in (("UTC", False), ("EST5", True)):
        said = call(OPERATOR, "counts", "--since", date, "--until", date, env=env | {"TZ": zone})
        assert ("these sums cover" in said.stdout) == is_wider
