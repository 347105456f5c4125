"""Named stories of releases that were taken back. `test_histories` tries them in any order."""

import pytest
from msgspec.structs import replace

from fleet_server.errors import ConflictError
from fleet_server.registry import restrictions
from fleet_server.rollouts import starting, sweeps
from fleet_server.rollouts.restoring import adopt_what_runs
from ota.messages import Installed
from tests.support.releases import MODEL

CANARY = {"waves": ("1", "100%"), "approve": True}


@pytest.fixture
def bad(paper):
    """The rollout of 2, which followed one of 1 to the devices a and b."""
    paper.enrol("a", {"side": "north"})
    paper.enrol("b", {"side": "south"})
    paper.roll_out("1")
    return paper.roll_out("2")


def _after(paper, rollout, verb="rollback"):
    paper.steer(rollout, verb)
    paper.settle()
    return paper.serving()


def _stranded(paper):
    query = "SELECT device FROM alert WHERE code = 'stranded' AND resolved IS NULL"
    return sorted(it for (it,) in paper.sql(query))


def test_rolling_back_the_fix_does_not_bring_back_what_it_mended(paper, bad):
    fix = paper.roll_out("3", **CANARY)
    assert sorted(_after(paper, bad).values()) == ["1", "3"]
    assert all("2" not in [it.version for it in one.model.held] for one in paper.devices.values())
    assert _after(paper, fix) == {"a": "1", "b": "1"}


def test_a_device_that_was_away_for_both_rollbacks_goes_back(paper, bad):
    paper.disconnect("b")
    _after(paper, bad)
    _after(paper, paper.roll_out("3"))
    assert paper.rollout(bad).counts == {"rolled-back": 1, "rolling-back": 1}
    paper.connect("b")
    paper.settle()
    assert paper.devices["b"].served == ["1", "2", "1"]
    assert paper.rollout(bad).counts == {"rolled-back": 2}


def test_a_device_leaves_the_bad_release_before_it_downloads_the_fix(paper, bad):
    paper.disconnect("b")
    _after(paper, bad)
    paper.roll_out("3")
    paper.connect("b")
    paper.settle()
    assert paper.devices["b"].served == ["1", "2", "1", "3"]


def test_a_pin_holds_against_a_rollback_says_so_and_gives_way_when_it_is_lifted(paper, bad):
    paper.pin("b")
    assert _after(paper, bad) == {"a": "1", "b": "2"}
    shown = paper.rollout(bad)
    assert (shown.counts, shown.serving) == ({"rolled-back": 1, "skipped": 1}, 1)
    assert _stranded(paper) == ["b"]
    paper.unpin("b")
    paper.settle()
    assert (paper.serving()["b"], paper.rollout(bad).counts) == ("1", {"rolled-back": 2})
    assert _stranded(paper) == []


def test_a_device_that_enrolled_on_the_bad_release_gets_the_one_before(paper, bad):
    paper.enrol("c")
    paper.settle()
    assert _after(paper, bad)["c"] == "1"
    assert paper.rollout(bad).counts == {"rolled-back": 3}


def test_a_withdrawal_after_a_rollback_goes_further_back_than_a_device_holds(paper, bad):
    assert _after(paper, paper.roll_out("3")) == {"a": "2", "b": "2"}
    assert paper.devices["a"].model.fallbacks == ()
    paper.withdraw("2")
    paper.settle()
    shown = paper.rollout(bad)
    assert paper.serving() == {"a": "1", "b": "1"}
    assert (shown.state, shown.counts, shown.serving) == ("withdrawn", {"rolled-back": 2}, 0)


def test_a_rollback_takes_its_release_off_devices_that_an_earlier_rollout_gave_it(paper, bad):
    group, everyone = paper.roll_out("3", select={"side": "north"}), paper.roll_out("3")
    assert _after(paper, everyone) == {"a": "2", "b": "2"}
    assert paper.rollout(group).counts == {"rolled-back": 1}
    paper.enrol("c", {"side": "north"})
    paper.settle()
    assert paper.devices["c"].served == ["2"]


def test_a_device_that_another_rollback_leaves_stranded_halts_no_rollout(paper):
    paper.enrol("a", {"side": "north"})
    paper.enrol("b", {"side": "south"})
    paper.disconnect("b")
    everyone = paper.roll_out("1")
    _after(paper, paper.roll_out("1", select={"side": "north"}))
    assert (paper.rollout(everyone).state, _stranded(paper)) == ("running", ["a"])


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
    _after(paper, third)
    assert "wait" not in {it.outcome for it in paper.rollout(third).gates}


def test_a_retry_brings_it_again_only_wave_by_wave(paper, bad):
    paper.roll_out("3")
    again = paper.roll_out("3", **CANARY)
    _after(paper, again)
    assert sorted(_after(paper, again, "retry").values()) == ["2", "3"]


def test_a_device_that_cannot_go_back_one_step_goes_back_two(paper, bad):
    third = paper.roll_out("3")
    paper.devices["a"].refuses.add("2")
    assert _after(paper, third) == {"a": "1", "b": "2"}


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


def test_a_devices_own_rollback_stands_until_a_retry(paper, bad):
    paper.devices["a"].refuses.add("3")
    third = paper.roll_out("3", roll_back=False)
    paper.devices["a"].go_back()
    paper.settle()
    assert _after(paper, third) == {"a": "1", "b": "2"}
    assert _after(paper, bad, "retry") == {"a": "2", "b": "2"}


def _carry(paper, name, assignment):
    paper.devices[name].hear(assignment)
    paper.devices[name].work()
    paper.connect(name)
    paper.settle()
    return paper.serving()[name]


def test_a_bundle_stands_until_it_is_withdrawn_or_a_later_rollout_comes(paper, bad):
    paper.disconnect("a")
    paper.roll_out("3")
    assert _carry(paper, "a", paper.export("a", "4")) == "4"
    assert _after(paper, paper.roll_out("1")) == {"a": "4", "b": "3"}
    paper.withdraw("4")
    paper.settle()
    assert paper.serving() == {"a": "3", "b": "3"}


def test_only_a_bundle_made_after_a_rollback_brings_its_release_again(paper, bad):
    third = paper.roll_out("3", select={"side": "south"})
    paper.label("a", {"side": "east"})
    paper.disconnect("a")
    early = paper.export("a", "3")
    _after(paper, paper.start("3"))
    assert _carry(paper, "a", early) == "2"
    assert paper.rollout(third).serving == 0
    assert _carry(paper, "a", paper.export("a", "3")) == "3"


def test_a_withdrawal_goes_back_one_bundle_and_no_further(paper, bad):
    for version in "134":
        _carry(paper, "a", paper.export("a", version))
    paper.withdraw("4")
    paper.settle()
    assert paper.devices["a"].served[-2:] == ["4", "3"]


@pytest.mark.parametrize("version", ["2", "4"])
def test_a_bundle_stands_before_it_is_installed_and_when_it_changes_nothing(paper, bad, version):
    paper.disconnect("a")
    paper.roll_out("3")
    paper.devices["a"].hear(paper.export("a", version))
    paper.connect("a")
    paper.settle()
    paper.devices["a"].work()
    paper.settle()
    assert paper.serving() == {"a": version, "b": "3"}


def test_a_bundle_that_is_only_made_and_a_pin_that_never_took_change_nothing(paper, bad):
    _carry(paper, "a", paper.export("a", "3"))
    paper.devices["a"].refuses.add("4")
    paper.pin("a", "4")
    paper.pin("b")
    _after(paper, bad)
    paper.unpin("a")
    paper.unpin("b")
    paper.export("b", "2")
    paper.settle()
    assert paper.serving() == {"a": "3", "b": "1"}


def _restore(paper):
    with paper.fleet.write() as work:
        adopt_what_runs(work, "Restored.")


def test_a_restore_orders_nothing_but_a_rollback_that_it_knows_holds(paper, bad):
    paper.disconnect("b")
    _after(paper, bad)
    paper.start("3")
    _restore(paper)
    paper.connect("b")
    paper.settle()
    assert paper.serving() == {"a": "1", "b": "1"}
    assert paper.sql("SELECT device FROM intent") == [("b",)]


def test_a_restore_undoes_nothing_that_the_lost_server_did(paper, bad, tmp_path):
    _after(paper, bad)
    paper.restart()
    backup = (paper.folder / "fleet.db").read_bytes()
    paper.roll_out("2", select={"side": "north"})
    paper.roll_out("3", select={"side": "south"})
    paper.restart()
    (paper.folder / "fleet.db").write_bytes(backup)
    _restore(paper)
    for name in "ab":
        paper.connect(name)
    paper.settle()
    assert paper.serving() == {"a": "2", "b": "3"}
    assert _after(paper, bad) == {"a": "1", "b": "3"}


def test_a_rollback_holds_for_a_group_as_it_was(paper, bad):
    paper.save_group("n", {"side": "north"})
    _after(paper, paper.roll_out("2", group="n"))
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
    _after(paper, fourth)
    assert paper.devices["b"].served == ["1", "2", "4", "3"]


def test_a_pin_that_has_ended_allows_nothing_and_cannot_be_retried(paper, bad):
    _after(paper, bad)
    for version in "23":
        paper.pin("a", version)
        paper.settle()
    paper.withdraw("3")
    paper.settle()
    assert paper.devices["a"].served[-2:] == ["3", "1"]
    assert paper.rollout(bad).counts == {"rolled-back": 2}
    paper.pin("a", "4")
    _after(paper, bad + 3)
    paper.unpin("a")
    assert _after(paper, bad + 3, "retry")["a"] == "1"
    assert paper.rollout(bad + 3).state == "aborted"


def test_a_rollout_whose_twin_was_rolled_back_is_not_retried(paper, bad):
    _after(paper, paper.roll_out("2"))
    with pytest.raises(ConflictError, match="rollback of rollout 3"):
        paper.steer(bad, "retry")


def test_a_rollout_that_lost_its_later_waves_brings_nothing_ungated(paper, bad):
    for name in "cdef":
        paper.enrol(name)
    untried = paper.roll_out("3", waves=("1", "50%", "100%"), approve=True)
    fix = paper.roll_out("4", **CANARY)
    _after(paper, untried, "promote")
    assert paper.rollout(untried).state == "aborted"
    assert sorted(_after(paper, fix).values()) == [*"222223"]


def test_another_device_goes_first_when_the_first_drops_out(paper, bad):
    paper.enrol("c")
    paper.settle()
    third = paper.start("3", **CANARY)
    first = next(it.name for it in paper.rollout(third).devices if it.wave == 1)
    paper.pin(first)
    paper.settle()
    assert paper.rollout(third).counts == {"skipped": 1, "updated": 1, "pending": 1}


def test_a_restriction_calls_off_an_order_that_has_not_been_carried_out(paper, bad):
    paper.disconnect("b")
    third = paper.roll_out("3")
    with paper.fleet.write() as work:
        restrictions.change(work, MODEL, {"region": ("eu",)})
        sweeps.begin(work, MODEL)
    paper.connect("b")
    paper.settle()
    assert (paper.serving()["b"], paper.rollout(third).counts["skipped"]) == ("2", 1)


def test_a_devices_own_word_that_it_had_a_release_gets_it_no_order(paper):
    liar = paper.enrol("a")
    first = paper.roll_out("1")
    liar.model = replace(liar.model, fallbacks=(Installed("4", "cpu", "0" * 64),))
    paper.settle()
    assert _after(paper, first) == {"a": "1"}
    assert _stranded(paper) == ["a"]


def test_a_large_start_is_whole_or_has_not_begun(paper, monkeypatch):
    monkeypatch.setattr(starting, "MEMBERS_AT_ONCE", 2)
    monkeypatch.setattr(sweeps, "MOST_DEVICES", 2)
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
