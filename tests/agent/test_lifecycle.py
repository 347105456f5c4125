import pytest
from msgspec.structs import replace

from edgefleet_agent.decisions import lifecycle
from edgefleet_agent.decisions.lifecycle import Event, ModelState, Phase
from edgefleet_ota.assignment import Choice, Order
from edgefleet_ota.messages import Installed, Problem

BAD = Problem("errors", "It failed.")


def _installed(version):
    return Installed(version, "cpu", version * 64)


def _ordered(model, version, attempt=None, withdrawn=(), **more):
    order = Order(attempt or int(version), version, (Choice("cpu", version * 64),), **more)
    return lifecycle.ordered(model, order, withdrawn)


def _after(*versions):
    model = ModelState()
    for version in versions:
        model = lifecycle.step(_ordered(model, version), Event.FETCHED)
        model = lifecycle.switched(model, _installed(version), None)
    return model


@pytest.mark.parametrize("phase", Phase)
def test_a_restart_in_any_phase_is_no_evidence_against_a_model(phase):
    before = replace(_after("1", "2"), phase=phase)
    after = lifecycle.restarted(before)
    assert (after.held, after.failure) == (before.held, None)


def test_an_untried_release_does_not_push_out_the_proven_one_behind_it():
    model = _after("1", "2", "3")
    assert [it.version for it in model.fallbacks] == ["2", "1"]
    assert [it.version for it in lifecycle.committed(model).fallbacks] == ["2"]


def test_the_last_proven_release_outlasts_any_run_of_untried_ones():
    model = lifecycle.committed(_after("1"))
    for version in "2345":
        model = lifecycle.step(_ordered(model, version), Event.FETCHED)
        model = lifecycle.switched(model, _installed(version), None)
    assert [it.version for it in model.fallbacks] == ["4", "1"]


def test_a_failure_holds_until_the_attempt_changes():
    model = lifecycle.reverted(_after("1", "2"), _installed("1"), BAD)
    assert _ordered(model, "2").phase is Phase.TRIAL
    assert _ordered(model, "2", attempt=9).phase is Phase.FETCHING


def test_a_local_rollback_does_not_stop_an_order_for_another_release():
    model = lifecycle.reverted(_ordered(_after("1", "2"), "3"), _installed("1"), BAD)
    assert (model.phase, model.failure) == (Phase.FETCHING, None)


def test_what_a_rollback_leaves_is_not_kept_as_a_fallback():
    model = lifecycle.step(_ordered(_after("1", "2"), "1", 3, rollback=True), Event.FETCHED)
    model = lifecycle.switched(model, _installed("1"), None)
    assert (model.current.version, model.fallbacks) == ("1", ())


def test_a_withdrawn_release_is_neither_installed_nor_fallen_back_on():
    model = _ordered(_after("1", "2"), "3", withdrawn=("1", "3"))
    assert (model.phase, model.fallbacks) == (Phase.TRIAL, ())


def test_a_release_that_is_gone_back_to_must_still_pass_its_own_trial():
    model = lifecycle.committed(_after("1"))
    for version in "23":
        model = lifecycle.step(_ordered(model, version), Event.FETCHED)
        model = lifecycle.switched(model, _installed(version), None)
    assert [it.version for it in lifecycle.committed(model).fallbacks] == ["2", "1"]
    assert (second := lifecycle.reverted(model, _installed("2"), BAD)).untried
    assert not lifecycle.reverted(second, _installed("1"), BAD).untried


def test_a_release_that_was_taken_back_is_no_fallback_until_it_is_ordered_again():
    assert lifecycle.taken_back(_after("1", "2", "3"), ("2",)).fallbacks == (_installed("1"),)

    model = lifecycle.taken_back(_ordered(_after("1", "2"), "3"), ("2",))
    model = lifecycle.switched(lifecycle.step(model, Event.FETCHED), _installed("3"), None)
    assert model.fallbacks == (_installed("1"),)
    assert lifecycle.taken_back(_ordered(model, "1", 9), ("1",)).fallbacks == model.fallbacks
