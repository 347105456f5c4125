"""No release gets past its waves and gates, whatever happens to their devices."""

import pytest

from edgefleet_server.errors import ConflictError
from edgefleet_server.registry import restrictions
from edgefleet_server.rollouts import starting, sweeps
from tests.support.paper_fleet import CANARY
from tests.support.releases import MODEL


def test_a_device_that_another_rollback_leaves_stranded_halts_no_rollout(paper):
    paper.enrol("a", {"side": "north"})
    paper.enrol("b", {"side": "south"})
    paper.disconnect("b")
    everyone = paper.roll_out("1")
    paper.after(paper.roll_out("1", select={"side": "north"}))
    assert (paper.rollout(everyone).state, paper.stranded()) == ("running", ["a"])


def test_a_rollout_that_lost_all_its_devices_passes_no_waves_to_return_by(paper, bad):
    for name in "ab":
        paper.disconnect(name)
    untried = paper.roll_out("3", waves=("1", "100%"), soak_seconds=600)
    later = paper.roll_out("4")
    assert paper.rollout(untried).state == "aborted"
    paper.steer(later, "rollback")
    for name in "ab":
        paper.connect(name)
    paper.settle()
    assert [it.served for it in paper.devices.values()] == [["1", "2"]] * 2


def test_no_gate_still_waits_in_a_rollout_that_has_ended(paper, bad):
    third = paper.roll_out("3", min_samples=200)
    assert "wait" in {it.outcome for it in paper.rollout(third).gates}
    paper.after(third)
    assert "wait" not in {it.outcome for it in paper.rollout(third).gates}


def test_a_retry_brings_it_again_only_wave_by_wave(paper, bad):
    paper.roll_out("3")
    again = paper.roll_out("3", **CANARY)
    paper.after(again)
    assert sorted(paper.after(again, "retry").values()) == ["2", "3"]


def test_a_rollout_that_lost_its_later_waves_brings_nothing_ungated(paper, bad):
    for name in "cdef":
        paper.enrol(name)
    untried = paper.roll_out("3", waves=("1", "50%", "100%"), approve=True)
    fix = paper.roll_out("4", **CANARY)
    paper.after(untried, "promote")
    assert paper.rollout(untried).state == "aborted"
    assert sorted(paper.after(fix).values()) == [*"222223"]


def test_another_device_goes_first_when_the_first_drops_out(paper, bad):
    paper.enrol("c")
    paper.settle()
    third = paper.start("3", **CANARY)
    first = next(it.name for it in paper.rollout(third).devices if it.wave == 1)
    paper.pin(first)
    paper.settle()
    assert paper.rollout(third).counts == {"skipped": 1, "updated": 1, "pending": 1}


def test_a_retry_lets_no_device_that_was_skipped_into_the_first_wave(paper, bad):
    for name in "cd":
        paper.enrol(name)
        paper.settle()
        paper.pin(name)
    third = paper.roll_out("3", **CANARY)
    paper.after(third)
    for name in "cd":
        paper.unpin(name)
    assert sorted(paper.after(third, "retry").values()) == [*"2223"]


def test_a_restriction_calls_off_an_order_that_has_not_been_carried_out(paper, bad):
    paper.disconnect("b")
    third = paper.roll_out("3")
    with paper.fleet.write() as work:
        restrictions.change(work, MODEL, {"region": ("eu",)})
        sweeps.begin(work, MODEL)
    paper.connect("b")
    paper.settle()
    assert (paper.serving()["b"], paper.rollout(third).counts["skipped"]) == ("2", 1)


def test_a_large_start_is_whole_or_has_not_begun(paper, monkeypatch):
    monkeypatch.setattr(starting, "MEMBERS_AT_ONCE", 2)
    monkeypatch.setattr(sweeps, "MAX_DEVICES", 2)
    for name in "abcde":
        paper.enrol(name)
    assert paper.rollout(paper.roll_out("1")).counts == {"updated": 5}
    monkeypatch.setattr(starting, "launch", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        paper.start("2")
    paper.settle()
    assert set(paper.serving().values()) == {"1"}
    with pytest.raises(ConflictError, match="has not started"):
        paper.steer(2, "resume")
