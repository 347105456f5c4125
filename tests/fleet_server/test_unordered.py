"""Releases that came outside any rollout: by bundles, a device's own rollback, or a lost server."""

import pytest
from msgspec.structs import replace

from edgefleet_ota.messages import Installed
from edgefleet_server.rollouts.restoring import adopt_what_runs
from tests.support.releases import MODEL


def test_a_devices_own_rollback_stands_until_a_retry(paper, bad):
    paper.devices["a"].refuses.add("3")
    third = paper.roll_out("3", roll_back=False)
    paper.devices["a"].go_back()
    paper.settle()
    assert paper.after(third) == {"a": "1", "b": "2"}
    assert paper.after(bad, "retry") == {"a": "2", "b": "2"}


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
    assert paper.after(paper.roll_out("1")) == {"a": "4", "b": "3"}
    paper.withdraw("4")
    paper.settle()
    assert paper.serving() == {"a": "3", "b": "3"}


def test_only_a_bundle_made_after_a_rollback_brings_its_release_again(paper, bad):
    third = paper.roll_out("3", select={"side": "south"})
    paper.label("a", {"side": "east"})
    paper.disconnect("a")
    early = paper.export("a", "3")
    paper.after(paper.start("3"))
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
    paper.after(bad)
    paper.unpin("a")
    paper.unpin("b")
    paper.export("b", "2")
    paper.settle()
    assert paper.serving() == {"a": "3", "b": "1"}


def _restore(paper):
    with paper.fleet.write() as work:
        adopt_what_runs(work, "Restored.")


def _back_up(paper):
    paper.restart()
    return (paper.folder / "fleet.db").read_bytes()


def _restore_from(paper, backup, connecting="ab"):
    paper.restart()
    (paper.folder / "fleet.db").write_bytes(backup)
    _restore(paper)
    for name in connecting:
        paper.connect(name)
    paper.settle()


def test_a_restore_orders_nothing_but_a_rollback_that_it_knows_holds(paper, bad):
    paper.disconnect("b")
    paper.after(bad)
    paper.pin("a", "4")
    paper.settle()
    paper.start("3")
    _restore(paper)
    paper.connect("b")
    paper.settle()
    assert paper.serving() == {"a": "4", "b": "1"}
    assert paper.sql("SELECT device FROM intent") == [("b",)]
    paper.unpin("a")
    paper.settle()
    assert paper.serving()["a"] == "1"
    assert paper.after(bad, "retry") == {"a": "2", "b": "2"}


def test_a_restore_undoes_nothing_that_the_lost_server_did(paper, bad, tmp_path):
    paper.after(bad)
    backup = _back_up(paper)
    paper.roll_out("2", select={"side": "north"})
    paper.roll_out("3", select={"side": "south"})
    _restore_from(paper, backup)
    assert paper.serving() == {"a": "2", "b": "3"}
    assert paper.after(bad) == {"a": "1", "b": "3"}


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_restore_brings_back_no_model_that_the_lost_server_removed(paper, bad, is_pinned):
    if is_pinned:
        paper.pin("a")
    backup = _back_up(paper)
    paper.remove(side="north")
    paper.settle()
    assert paper.devices["a"].status().models == {}
    _restore_from(paper, backup)
    assert paper.devices["a"].status().models == {}
    assert paper.after(bad)["b"] == "1"
    assert paper.devices["a"].status().models == {}
    paper.roll_out("3")
    assert paper.serving() == {"a": "3", "b": "3"}


def _lose_a_removal(paper):
    """The lost server removed the model from a, which the restored one has yet to hear from."""
    backup = _back_up(paper)
    paper.remove(side="north")
    paper.settle()
    paper.disconnect("a")
    _restore_from(paper, backup, connecting="b")


def _models_on_return(paper):
    paper.connect("a")
    paper.settle()
    return paper.devices["a"].status().models


def test_a_pin_made_after_a_restore_outweighs_a_lost_removal(paper, bad):
    _lose_a_removal(paper)
    paper.pin("a", "3")
    assert _models_on_return(paper)[MODEL].serving.version == "3"
    paper.roll_out("4")
    assert paper.serving() == {"a": "3", "b": "4"}


def test_a_rollback_ends_without_the_device_of_a_lost_removal(paper, bad):
    _lose_a_removal(paper)
    paper.after(bad)
    assert _models_on_return(paper) == {}
    assert paper.rollout(bad).state == "rolled-back"


def test_a_lost_removal_outlasts_a_second_restore(paper, bad):
    _lose_a_removal(paper)
    _restore(paper)
    assert _models_on_return(paper) == {}


def test_a_lost_removal_ends_the_models_alerts(paper, bad):
    paper.after(bad - 1)
    paper.after(bad)
    assert paper.stranded() == ["a", "b"]
    _lose_a_removal(paper)
    assert _models_on_return(paper) == {}
    assert paper.stranded() == ["b"]


def _lose_disk(paper):
    paper.devices["a"].model, paper.devices["a"].serial = None, (0, 0)
    _models_on_return(paper)
    return paper.serving()["a"]


def test_after_a_restore_a_device_that_lost_its_disk_gets_its_model_again(paper, bad):
    _restore(paper)
    assert _lose_disk(paper) == "2"


@pytest.mark.parametrize("version", [None, "3"])
def test_a_pinned_device_that_lost_its_disk_gets_what_it_had(paper, bad, version):
    paper.pin("a", version)
    paper.roll_out("4")
    assert _lose_disk(paper) == (version or "2")
    paper.after(bad)
    _restore(paper)
    assert _lose_disk(paper) == (version or "2")
    paper.disconnect("a")
    paper.withdraw(version or "2")
    assert _lose_disk(paper) == "1"


def test_a_device_that_left_a_pinned_release_by_itself_is_not_given_it_by_a_rollout(paper, bad):
    paper.pin("a")
    third = paper.roll_out("3")
    paper.pin("a", "3")
    paper.settle()
    paper.devices["a"].go_back()
    paper.settle()
    paper.unpin("a")
    paper.settle()
    assert paper.serving()["a"] == "2"
    assert paper.after(third, "retry")["a"] == "3"


def test_a_devices_own_word_that_it_had_a_release_gets_it_no_order(paper):
    liar = paper.enrol("a")
    first = paper.roll_out("1")
    liar.model = replace(liar.model, fallbacks=(Installed("4", "cpu", "0" * 64),))
    paper.settle()
    assert paper.after(first) == {"a": "1"}
    assert paper.stranded() == ["a"]


@pytest.mark.parametrize(
    ("version", "counts"), [("3", {"updated": 2}), ("4", {"updated": 1, "superseded": 1})]
)
def test_a_rollout_completes_when_its_last_wave_goes_by_bundle(paper, bad, version, counts):
    paper.disconnect("b")
    third = paper.roll_out("3", waves=("1", "100%"))
    assert _carry(paper, "b", paper.export("b", version)) == version
    assert (paper.rollout(third).state, paper.rollout(third).counts) == ("completed", counts)


def test_a_bundle_that_was_called_off_is_no_way_back(paper, bad, monkeypatch):
    paper.devices["a"].hear(paper.export("a", "4"))
    with monkeypatch.context() as slow:
        slow.setattr(paper.devices["a"], "work", lambda: None)
        paper.settle()
    assert paper.after(paper.roll_out("3"))["a"] == "2"
    assert "4" not in paper.devices["a"].served


def test_a_device_that_left_a_bundles_release_offline_is_not_given_it_again(paper, bad):
    paper.disconnect("a")
    third = paper.roll_out("3")
    paper.devices["a"].hear(paper.export("a", "3"))
    paper.devices["a"].work()
    paper.devices["a"].go_back()
    paper.connect("a")
    paper.settle()
    assert paper.serving()["a"] == "2"
    assert paper.after(third, "retry")["a"] == "3"
