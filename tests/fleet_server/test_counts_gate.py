"""The gate for counts: stories through the real database and judge, and made-up traffic."""

import pytest

from edgefleet_server.monitoring import retention
from edgefleet_server.rollouts import actions, progress
from edgefleet_server.store.tables.rollouts import Rollout
from tests.support.clocks import pass_time
from tests.support.counts import backdate, let_pass, report, tell_counts
from tests.support.doors import rehearse
from tests.support.waiting import eventually

DAY = 86_400
BUSY = 12  # People a minute.


class Shops:
    """Five shops with a door each. Release 2 has just gone to the first of them."""

    def __init__(self, paper, first=3, earlier=((1, BUSY), (2, BUSY)), today=BUSY, **plan):
        """`earlier` has days ago, and the count of each minute of that day from this time on."""
        self.paper, self.fleet = paper, paper.fleet
        let_pass(self.fleet, 900 - self.fleet.clock() % 900)
        self.now = int(self.fleet.clock() // 60 * 60)
        for name in "abcde":
            paper.enrol(name)
            backdate(self.fleet, name, 9 * DAY)
            for ago, count in (*earlier, (0, None)):
                halves = (BUSY, BUSY, count, count, count) if ago else (today, today)
                start = self.now - ago * DAY - 3600
                reports = (report(start + 1800 * at, [it] * 30) for at, it in enumerate(halves))
                tell_counts(self.fleet, name, *reports)
        paper.roll_out("1")
        plan = {"soak_seconds": 600, "accept_changes": False} | plan
        self.rollout = paper.roll_out("2", waves=(str(first), "100%"), **plan)

    def count(self, updated, waiting, minutes=12, setup="a"):
        """Returns the rollout's state and wave, and the gate's outcome, after so many minutes."""
        let_pass(self.fleet, 60 * minutes)
        for name, version in self.paper.serving().items():
            count, own = (updated, setup) if version == "2" else (waiting, "a")
            tell_counts(self.fleet, name, report(self.now, [count] * minutes, version, own))
        self.now += 60 * minutes
        self.paper.settle()
        with self.fleet.read() as work:
            rollout = work.db.get(Rollout, self.rollout)
            query = "SELECT findings FROM decision WHERE wave = 0 AND findings != '[]' ORDER BY id"
            self.findings = self.paper.sql(query)[-1][0]
            outcome = self.findings.partition('"counts","target":"cpu","outcome":"')[2].split('"')[
                0
            ]
            return rollout.state, rollout.wave, outcome


def test_a_release_that_halves_the_count_is_rolled_back(paper):
    shops = Shops(paper)
    assert shops.count(BUSY // 2, BUSY) == ("rolled-back", 0, "fail")
    assert (
        "counted 216, where 432 were expected. The clearest fall is at door/exit" in shops.findings
    )
    assert set(paper.serving().values()) == {"1"}


@pytest.mark.parametrize(
    ("shops", "counted", "outcome"),
    [
        ({}, (BUSY - 1, BUSY), "pass"),
        ({}, (BUSY // 3, BUSY // 3), "pass"),  # It rains on all of them.
        ({"earlier": ((1, 0), (2, 0))}, (0, BUSY), "not judged"),  # They close now every day.
        ({"earlier": ((1, BUSY), (7, 0))}, (0, BUSY), "not judged"),  # Or on this day of the week.
        ({"earlier": (), "today": 0}, (0, 0), "not judged"),  # It is their first night.
        ({}, (None, BUSY), "not judged"),  # The cameras are lost.
        ({}, (1, BUSY, 12, "moved"), "not judged"),  # Their lines were moved.
        ({"accept_changes": True}, (1, BUSY), "not judged"),
    ],
)
def test_a_fall_with_another_cause_holds_no_release_back(paper, shops, counted, outcome):
    assert Shops(paper, **shops).count(*counted) == ("running", 1, outcome)


def test_one_door_that_falls_holds_the_wave_and_fails_it_only_if_that_lasts(paper):
    shops = Shops(paper, first=1)
    assert shops.count(1, BUSY) == ("running", 0, "wait")
    assert shops.count(1, BUSY, 20) == ("rolled-back", 0, "fail")


def test_one_door_with_no_earlier_day_holds_the_wave_for_an_hour_at_most(paper):
    shops = Shops(paper, first=1, earlier=())
    assert shops.count(0, BUSY, 30) == shops.count(0, BUSY, 25) == ("running", 0, "wait")
    assert shops.count(0, BUSY, 10) == ("running", 1, "not judged")


def test_a_retry_is_judged_by_its_own_counts(paper):
    shops = Shops(paper, roll_back=False)
    assert shops.count(0, BUSY, 30) == ("halted", 0, "fail")
    shops.now += 60
    with paper.fleet.write() as work:  # As the API does.
        actions.VERBS["retry"](work, rollout := work.db.get(Rollout, shops.rollout))
        progress.decide(work, rollout, "retry", "")
    paper.settle()
    let_pass(paper.fleet, 60)
    assert shops.count(BUSY, BUSY) == ("running", 1, "pass")


@pytest.mark.slow
def test_on_made_up_traffic_it_stops_few_good_releases_and_many_that_miss_half():
    good = [rehearse(50_000 + it)[0] for it in range(100)]
    bad = [rehearse(51_003 + 5 * it, 0.5, (9, 17))[0] for it in range(40)]  # Of 30 devices.
    assert good.count("fail") <= 2
    assert bad.count("fail") >= 24


@pytest.mark.slow
def test_counts_are_judged_given_and_compacted_on_postgresql(open_site, postgres):
    site = open_site(**postgres.new())
    site.add()
    site.deploy("1")
    site.publish("2")
    backdate(fleet := site.server.fleet, "one", 9 * DAY)
    now = int(fleet.clock() // 60 * 60)
    starts = [now - ago * DAY + 1800 * it for ago in (3, 1) for it in range(-3, 3)]
    tell_counts(fleet, "one", *(report(it, [BUSY] * 30) for it in (*starts, now - 1800)))
    rollout = site.start_rollout("2", soak_seconds=7200)
    eventually(lambda: site.member(rollout)["state"] == "updated")
    pass_time(site, 1800)
    tell_counts(fleet, "one", report(now, [1] * 30, "2"))
    assert "it counted 30, where 360 were expected" in site.wait(rollout)["reason"]

    def total():
        return sum(it["count"] for it in site.client.counts(since=now - 4 * DAY, step=DAY))

    pass_time(site, 20 * DAY)
    list(retention.compact(fleet))
    assert total() == 13 * 30 * BUSY + 30
    assert {it["seconds"] for it in site.client.counts(since=now - 4 * DAY, step=60)} == {3600}
