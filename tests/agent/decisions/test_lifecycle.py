import msgspec
import pytest
from msgspec.structs import replace

from edgefleet_agent.decisions import lifecycle
from edgefleet_agent.decisions.lifecycle import Event, ModelState, Phase
from tests.support.records import BAD, after, installed, ordered


@pytest.mark.parametrize("phase", Phase)
def test_a_restart_in_any_phase_is_no_evidence_against_a_model(phase):
    before = replace(after("1", "2"), phase=phase)
    later = lifecycle.restarted(before)
    assert (later.held, later.failure) == (before.held, None)


def test_an_untried_release_does_not_push_out_the_proven_one_behind_it():
    model = after("1", "2", "3")
    assert [it.version for it in model.fallbacks] == ["2", "1"]
    assert [it.version for it in lifecycle.committed(model).fallbacks] == ["2"]


def test_the_last_proven_release_outlasts_any_run_of_untried_ones():
    model = lifecycle.committed(after("1"))
    for version in "2345":
        model = lifecycle.step(ordered(model, version), Event.FETCHED)
        model = lifecycle.switched(model, installed(version), None)
    assert [it.version for it in model.fallbacks] == ["4", "1"]


def test_a_failure_holds_until_the_attempt_changes():
    model = lifecycle.rolled_back(after("1", "2"), installed("1"), BAD)
    assert ordered(model, "2").phase is Phase.TRIAL
    assert ordered(model, "2", attempt=9).phase is Phase.FETCHING


def test_a_local_rollback_does_not_stop_an_order_for_another_release():
    model = lifecycle.rolled_back(ordered(after("1", "2"), "3"), installed("1"), BAD)
    assert (model.phase, model.failure) == (Phase.FETCHING, None)


def test_what_a_rollback_leaves_is_not_kept_as_a_fallback():
    model = lifecycle.step(ordered(after("1", "2"), "1", 3, rollback=True), Event.FETCHED)
    model = lifecycle.switched(model, installed("1"), None)
    assert (model.current.version, model.fallbacks) == ("1", ())


def test_a_withdrawn_release_is_neither_installed_nor_fallen_back_on():
    model = ordered(after("1", "2"), "3", withdrawn=("1", "3"))
    assert (model.phase, model.fallbacks) == (Phase.TRIAL, ())


def test_a_release_that_is_gone_back_to_must_still_pass_its_own_trial():
    model = lifecycle.committed(after("1"))
    for version in "23":
        model = lifecycle.step(ordered(model, version), Event.FETCHED)
        model = lifecycle.switched(model, installed(version), None)
    assert [it.version for it in lifecycle.committed(model).fallbacks] == ["2", "1"]
    assert (second := lifecycle.rolled_back(model, installed("2"), BAD)).untried
    assert not lifecycle.rolled_back(second, installed("1"), BAD).untried


def test_a_release_that_was_taken_back_is_no_fallback_until_it_is_ordered_again():
    assert lifecycle.taken_back(after("1", "2", "3"), ("2",)).fallbacks == (installed("1"),)

    model = lifecycle.taken_back(ordered(after("1", "2"), "3"), ("2",))
    model = lifecycle.switched(lifecycle.step(model, Event.FETCHED), installed("3"), None)
    assert model.fallbacks == (installed("1"),)
    assert lifecycle.taken_back(ordered(model, "1", 9), ("1",)).fallbacks == model.fallbacks


@pytest.mark.parametrize("phase", Phase)
def test_a_repair_disturbs_no_update(phase):
    model = replace(after("1"), phase=phase)
    resting = phase in (Phase.STEADY, Phase.TRIAL)
    assert lifecycle.repair_needed(model).phase is (Phase.FETCHING if resting else phase)


def test_a_try_that_is_cut_short_can_begin_again_and_its_bytes_count_for_its_own_attempt():
    proving = lifecycle.step(ordered(after("1"), "2"), Event.FETCHED)
    ended = lifecycle.try_ended(proving, 2, 500)
    assert (ended.phase, ended.bytes_received) == (Phase.FETCHING, 500)
    assert lifecycle.try_ended(proving, 1, 500).bytes_received == 0


def test_the_stored_keys_are_those_of_the_first_release():
    keys = {"compromise": "Why.", "seeks_better": True, "beyond_repair": msgspec.to_builtins(BAD)}
    model = msgspec.convert(
        keys | {"siblings": [{"target": "cpu", "manifest": "1" * 64}]}, ModelState
    )
    assert (model.fallback_reason, model.repair_failure) == ("Why.", BAD)
    assert (model.wants_better_artifact, model.choices) == (True, after("1").choices)
