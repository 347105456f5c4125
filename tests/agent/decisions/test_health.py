from collections import Counter

import pytest
from msgspec.structs import replace

from edgefleet_agent.decisions import lifecycle
from edgefleet_agent.decisions.health import (
    Action,
    Health,
    Observation,
    RollBack,
    is_window_over,
    judge,
    may_load_standby,
)
from edgefleet_agent.decisions.lifecycle import Event
from edgefleet_ota.assignment import Limits
from edgefleet_ota.telemetry import bucket_of
from tests.support.records import BAD, after, installed, ordered

ON_TRIAL = after("1", "2", limits=Limits(latency_ms=10, trial_seconds=100, trial_requests=20))
COMMITTED = lifecycle.committed(ON_TRIAL)
SLOW = Counter({bucket_of(50): 20})


def seen(now=1, active="2", memory=10**6, standby_until=0, **counts):
    return Observation(
        now=now,
        health=Health(since=0, **counts),
        active=active and installed(active),
        memory_bytes=memory,
        memory_budget=10**9,
        standby_needed_until=standby_until,
    )


@pytest.mark.parametrize(
    ("observation", "action"),
    [
        (seen(now=99, requests=1000), Action.WAIT),
        (seen(now=100, requests=20), Action.COMMIT),
        (seen(now=10**6, requests=19), Action.RELEASE_STANDBY),
        (seen(now=200, requests=19, standby_until=201), Action.WAIT),
        (seen(now=100, requests=20, active=None), Action.WAIT),
        (seen(now=100, requests=20, active="1"), Action.REPAIR),
        (seen(crashes=2, errors=2, requests=2), Action.WAIT),
        (seen(errors=3, requests=150), Action.WAIT),
    ],
)
def test_a_trial_needs_both_time_and_requests_on_the_release_itself(observation, action):
    assert judge(ON_TRIAL, observation) is action


@pytest.mark.parametrize(
    ("facts", "on_trial", "later"),
    [
        ({"crashes": 3}, "crashed", None),
        ({"crashes": 6}, "crashed", "crashed"),
        ({"errors": 3, "requests": 149}, "errors", None),
        ({"errors": 20, "requests": 39}, "errors", "errors"),
        ({"latency": SLOW, "requests": 20}, "too_slow", None),
        ({"memory": 2 * 10**9, "requests": 20}, "too_much_memory", "too_much_memory"),
    ],
)
def test_a_fault_comes_before_a_commit_and_the_limits_loosen_after_one(facts, on_trial, later):
    verdicts = [judge(model, seen(now=100, **facts)) for model in (ON_TRIAL, COMMITTED)]
    codes = [it.problem.code if isinstance(it, RollBack) else None for it in verdicts]
    assert codes == [on_trial, later]


def test_a_withdrawn_release_is_left_even_before_it_is_loaded():
    withdrawn = ordered(COMMITTED, "2", withdrawn=("2",))
    assert judge(withdrawn, seen(active=None)).problem.message == "Version 2 was withdrawn."


def test_a_release_that_cannot_be_repaired_gives_way_to_the_fallback_that_answers():
    broken = replace(COMMITTED, repair_failure=BAD)
    assert judge(broken, seen(active="1")) == RollBack(BAD)
    assert judge(broken, seen()) is Action.RELEASE_STANDBY


def test_old_faults_are_forgotten_only_after_the_trial():
    assert [is_window_over(COMMITTED, seen(now=it)) for it in (600, 601)] == [False, True]
    assert not is_window_over(ON_TRIAL, seen(now=10**6))


def test_a_standby_is_never_a_third_worker():
    proving = lifecycle.step(ordered(COMMITTED, "3"), Event.FETCHED)
    assert may_load_standby(COMMITTED, installed("2"))
    assert not may_load_standby(proving, installed("2"))
    assert not may_load_standby(COMMITTED, installed("1"))
    assert not may_load_standby(after("1"), installed("1"))
