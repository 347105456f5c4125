import pytest
from msgspec.structs import replace

from edgefleet_agent.decisions import install, lifecycle
from edgefleet_agent.decisions.install import ShadowOutcome
from edgefleet_agent.decisions.lifecycle import Event
from edgefleet_agent.decisions.retries import Progress, Retries
from edgefleet_agent.serving.worker import (
    CrashedError,
    HungError,
    NoResourcesError,
    OutOfMemoryError,
)
from edgefleet_ota.assignment import Limits, Shadowing
from edgefleet_ota.messages import ModelStatus, Problem
from tests.support.records import BAD, after, installed, ordered

ONE, TWO, THREE = map(installed, "123")
MAY_STOP = Limits(stop_then_start=True)
UPDATE = ordered(after("1", "2"), "3")
REPAIR = lifecycle.repair_needed(after("1", "2", limits=MAY_STOP))


def test_an_install_ends_with_its_order_or_a_rollback_but_not_with_the_old_releases_commit():
    assert install.why_cancelled(UPDATE, lifecycle.committed(UPDATE)) is None
    assert "newer order" in install.why_cancelled(UPDATE, ordered(UPDATE, "3", attempt=9))
    assert "rollback" in install.why_cancelled(REPAIR, lifecycle.step(REPAIR, Event.CANCELLED))
    assert install.why_cancelled(REPAIR, lifecycle.rolled_back(REPAIR, ONE, BAD))


def test_only_a_rollback_to_a_held_release_skips_the_proof():
    assert install.held_rollback(ordered(after("1", "2"), "1", 3, rollback=True)) == ONE
    assert install.held_rollback(ordered(after("1", "2"), "1", 3)) is None
    assert install.held_rollback(ordered(after("2"), "1", 3, rollback=True)) is None


def test_the_old_release_stops_first_only_for_lack_of_room_and_if_the_order_allows():
    allowed, no_room = ordered(UPDATE, "3", limits=MAY_STOP), OutOfMemoryError.code
    shadowed = ordered(UPDATE, "3", limits=MAY_STOP, shadow=Shadowing(0.9, 10))
    assert install.may_stop_first(allowed, TWO, no_room)
    assert not install.may_stop_first(allowed, TWO, "wrong_answers")
    assert not install.may_stop_first(UPDATE, TWO, no_room)
    assert not install.may_stop_first(shadowed, TWO, no_room)
    assert [install.may_stop_first(REPAIR, it, no_room) for it in (ONE, TWO)] == [True, False]


@pytest.mark.parametrize(
    ("code", "if_new", "if_it_has_worked"),
    [
        (NoResourcesError.code, True, True),
        (OutOfMemoryError.code, False, True),
        (CrashedError.code, False, True),
        (HungError.code, False, True),
        ("wrong_answers", False, False),
    ],
)
def test_what_has_worked_here_is_not_given_up_for_lack_of_room(code, if_new, if_it_has_worked):
    problem, upgrade = Problem(code, ""), replace(REPAIR, wants_better_artifact=True)
    assert install.is_worth_retrying(UPDATE, {THREE: problem}) is if_new
    assert install.is_worth_retrying(REPAIR, {TWO: problem}) is if_it_has_worked
    assert install.is_worth_retrying(upgrade, {TWO: problem}) is if_new


def test_a_candidate_is_compared_only_with_a_release_that_is_in_good_order():
    withdrawn = ordered(UPDATE, "3", withdrawn=("2",))
    assert install.baseline(UPDATE, THREE, old_loads=True) == TWO
    assert install.baseline(UPDATE, THREE, old_loads=False) is None
    assert install.baseline(withdrawn, THREE, old_loads=True) is None
    assert install.baseline(REPAIR, TWO, old_loads=True) is None


@pytest.mark.parametrize(
    ("fault", "passed", "old_loads", "outcome"),
    [
        (None, False, True, ShadowOutcome.WAIT),
        (None, True, True, ShadowOutcome.SWITCH),
        (None, False, False, ShadowOutcome.SWITCH),
        (BAD, False, False, ShadowOutcome.REFUSE),
    ],
)
def test_a_shadow_counts_only_while_its_order_stands(fault, passed, old_loads, outcome):
    model = lifecycle.shadowing(lifecycle.step(UPDATE, Event.FETCHED), THREE)
    facts = {"passed": passed, "old_loads": old_loads}
    assert install.shadow_outcome(model, fault, **facts) is outcome
    assert install.shadow_outcome(ordered(model, "4"), fault, **facts) is ShadowOutcome.DISCARD


def test_a_candidates_files_are_kept_only_while_it_is_wanted():
    assert install.artifacts_to_keep(UPDATE) == (TWO, ONE, THREE)
    assert install.artifacts_to_keep(lifecycle.failed(UPDATE, BAD)) == (TWO, ONE)


def test_the_pause_after_repeated_interruptions_grows_and_has_a_limit():
    assert [install.pause_after(it) for it in (2, 3, 4, 99)] == [0, 4, 8, 4096]


def test_retries_back_off_until_their_subject_changes():
    retries = Retries(longest_seconds=30)
    for _ in range(10):
        retries.add_failure(0, "order")
    assert [retries.is_due(it, "order") for it in (7, 30)] == [False, True]
    assert (retries.is_due(0, "next"), retries.has_failed("next")) == (True, False)
    retries.add_failure(0, "next")
    assert retries.is_due(2, "next")


def test_a_delay_is_reported_once_for_each_cause_and_shown_only_while_fetching():
    progress, full = Progress(), Problem("disk", "It is full.")
    messages = [progress.set_delay(it) for it in (BAD, full, full)]
    assert messages == ["The update waits. It failed.", "The update waits. It is full.", None]
    progress.count(5)
    status = progress.added_to(ModelStatus("fetching", bytes_received=1))
    assert (status.delay, status.bytes_received) == (full, 6)
    assert progress.added_to(ModelStatus("trial")).delay is None
