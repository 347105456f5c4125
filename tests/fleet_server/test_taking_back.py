"""Named stories of releases that were taken back. `test_histories` tries them in any order."""

import pytest

from edgefleet_server.errors import ConflictError
from tests.support.paper_fleet import CANARY


def test_rolling_back_the_fix_does_not_bring_back_what_it_mended(paper, bad):
    fix = paper.roll_out("3", **CANARY)
    assert sorted(paper.after(bad).values()) == ["1", "3"]
    assert all("2" not in [it.version for it in one.model.held] for one in paper.devices.values())
    assert paper.after(fix) == {"a": "1", "b": "1"}


def test_a_device_that_was_away_for_both_rollbacks_goes_back(paper, bad):
    paper.disconnect("b")
    paper.after(bad)
    paper.after(paper.roll_out("3"))
    assert paper.rollout(bad).counts == {"rolled-back": 1, "rolling-back": 1}
    paper.connect("b")
    paper.settle()
    assert paper.devices["b"].served == ["1", "2", "1"]
    assert paper.rollout(bad).counts == {"rolled-back": 2}


def test_a_device_leaves_the_bad_release_before_it_downloads_the_fix(paper, bad):
    paper.disconnect("b")
    paper.after(bad)
    paper.roll_out("3")
    paper.connect("b")
    paper.settle()
    assert paper.devices["b"].served == ["1", "2", "1", "3"]


def test_a_pin_holds_against_a_rollback_says_so_and_gives_way_when_it_is_lifted(paper, bad):
    paper.pin("b")
    assert paper.after(bad) == {"a": "1", "b": "2"}
    shown = paper.rollout(bad)
    assert (shown.counts, shown.serving) == ({"rolled-back": 1, "skipped": 1}, 1)
    assert paper.stranded() == ["b"]
    paper.unpin("b")
    paper.settle()
    assert (paper.serving()["b"], paper.rollout(bad).counts) == ("1", {"rolled-back": 2})
    assert paper.stranded() == []


def test_a_device_that_enrolled_on_the_bad_release_gets_the_one_before(paper, bad):
    paper.enrol("c")
    paper.settle()
    assert paper.after(bad)["c"] == "1"
    assert paper.rollout(bad).counts == {"rolled-back": 3}


def test_a_withdrawal_after_a_rollback_goes_further_back_than_a_device_holds(paper, bad):
    assert paper.after(paper.roll_out("3")) == {"a": "2", "b": "2"}
    assert paper.devices["a"].model.fallbacks == ()
    paper.withdraw("2")
    paper.settle()
    shown = paper.rollout(bad)
    assert paper.serving() == {"a": "1", "b": "1"}
    assert (shown.state, shown.counts, shown.serving) == ("withdrawn", {"rolled-back": 2}, 0)


def test_a_rollback_takes_its_release_off_devices_that_an_earlier_rollout_gave_it(paper, bad):
    group, everyone = paper.roll_out("3", select={"side": "north"}), paper.roll_out("3")
    assert paper.after(everyone) == {"a": "2", "b": "2"}
    assert paper.rollout(group).counts == {"rolled-back": 1}
    paper.enrol("c", {"side": "north"})
    paper.settle()
    assert paper.devices["c"].served == ["2"]


def test_a_device_that_cannot_go_back_one_step_goes_back_two(paper, bad):
    third = paper.roll_out("3")
    paper.devices["a"].refuses.add("2")
    assert paper.after(third) == {"a": "1", "b": "2"}
    paper.devices["a"].refuses.clear()
    paper.roll_out("4", select={"side": "south"})
    assert paper.serving()["a"] == "1"
    assert paper.after(third)["a"] == "2"


def test_lifting_a_pin_ends_its_rollout_and_rewrites_no_other(paper, bad):
    paper.disconnect("a")
    paper.pin("a", "1")
    paper.unpin("a")
    paper.connect("a")
    paper.settle()
    assert paper.devices["a"].served == ["1", "2"]
    assert (paper.rollout(bad + 1).state, paper.rollout(bad).counts) == ("aborted", {"updated": 2})


def test_a_pin_on_a_device_that_refused_a_release_is_on_what_it_serves(paper, bad):
    paper.devices["a"].refuses.add("3")
    paper.roll_out("3", roll_back=False)
    paper.pin("a")
    paper.settle()
    assert paper.sql("SELECT version, wanted, state FROM standing WHERE device = 'a'") == [
        ("2", "2", "current")
    ]


def test_a_rollback_holds_for_a_group_as_it_was(paper, bad):
    paper.save_group("n", {"side": "north"})
    paper.after(paper.roll_out("2", group="n"))
    paper.save_group("n", {"side": "south"})
    paper.enrol("c", {"side": "north"})
    paper.label("b", {"line": "1"})
    paper.settle()
    assert paper.serving() == {"a": "1", "b": "2", "c": "1"}


def test_a_device_that_goes_back_to_a_paced_rollouts_release_stays_on_it(paper, bad):
    paper.pin("b")
    paper.roll_out("3", max_downloads=1)
    paper.disconnect("b")
    paper.unpin("b")
    fourth = paper.roll_out("4")
    paper.connect("b")
    paper.settle()
    paper.after(fourth)
    assert paper.devices["b"].served == ["1", "2", "4", "3"]


def test_a_pin_that_has_ended_allows_nothing_and_cannot_be_retried(paper, bad):
    paper.after(bad)
    for version in "23":
        paper.pin("a", version)
        paper.settle()
    paper.withdraw("3")
    paper.settle()
    assert paper.devices["a"].served[-2:] == ["3", "1"]
    assert paper.rollout(bad).counts == {"rolled-back": 2}
    paper.pin("a", "4")
    paper.after(bad + 3)
    paper.unpin("a")
    assert paper.after(bad + 3, "retry")["a"] == "1"
    assert paper.rollout(bad + 3).state == "aborted"


def test_a_rollout_whose_twin_was_rolled_back_is_not_retried(paper, bad):
    paper.after(paper.roll_out("2"))
    with pytest.raises(ConflictError, match="rollback of rollout 3"):
        paper.steer(bad, "retry")
