"""What is held against a release of the agent, and for how long."""

import msgspec
import pytest

from edgefleet_agent.decisions import agent_orders
from edgefleet_agent.decisions.agent_orders import NOT_RECONNECTED, AgentState
from edgefleet_agent.decisions.installed_agents import (
    BASE,
    InstalledAgents,
    based_on,
    committed,
    refused,
    reverted,
)
from edgefleet_agent.decisions.watchdog import CRASH_WINDOW_SECONDS, Crashes, Watchdog
from edgefleet_ota.assignment import Choice, Limits, Order
from edgefleet_ota.messages import Installed, Problem

ONE, TWO = (Installed(it, BASE.target, it * 64) for it in "12")
CRASHED, AWAY = Problem("crashed", "It died."), Problem(NOT_RECONNECTED, "")


def ordered(release, attempt, state=None, withdrawn=()):
    order = Order(attempt, release.version, (Choice(release.target, release.manifest),))
    return agent_orders.ordered(state or AgentState(), order, withdrawn)


def reported(state, agents):
    return agent_orders.rolled_back(state, agents.rollbacks[-1], agents)


def test_a_failure_holds_until_the_attempt_changes():
    agents = refused(InstalledAgents(), ONE, CRASHED, 1)
    state = reported(ordered(ONE, 1), agents)
    assert (state.failure, ordered(ONE, 1, state).wanted(agents)) == (CRASHED, None)
    again = ordered(ONE, 2, state)
    assert (again.wanted(agents), again.reported) == (ONE, state.reported)


def test_a_rollback_says_nothing_about_a_later_order():
    assert reported(ordered(ONE, 2), refused(InstalledAgents(), ONE, CRASHED, 1)).failure is None
    assert (
        reported(ordered(TWO, 2), reverted(InstalledAgents(current=ONE), CRASHED)).failure is None
    )
    assert (
        reported(ordered(ONE, 2), reverted(InstalledAgents(current=ONE), CRASHED)).failure
        == CRASHED
    )


def test_one_missed_reconnection_is_forgiven():
    state = reported(ordered(ONE, 1), agents := refused(InstalledAgents(), ONE, AWAY, 1))
    assert state.wanted(agents) == ONE
    assert reported(state, refused(agents, ONE, AWAY, 1)).failure == AWAY


def test_a_withdrawal_is_final():
    state = ordered(ONE, 2, ordered(ONE, 1, withdrawn=("1",)))
    assert state.wanted(InstalledAgents()) is None
    assert agent_orders.agent_status(state, InstalledAgents(current=TWO, previous=ONE)).held == (
        "base",
    )


def test_the_way_back_ends_at_the_base():
    agents = committed(committed(InstalledAgents(), ONE, rollback=False), TWO, rollback=False)
    assert agents.held == (TWO, ONE, BASE)
    assert committed(agents, ONE, rollback=True).held == (ONE, BASE)
    assert reverted(reverted(agents, CRASHED), CRASHED).held == (BASE,)


def test_an_agent_installed_by_hand_runs_and_stays():
    agents = InstalledAgents(base="0.1", current=TWO, previous=ONE)
    assert based_on(agents, "0.1") == agents
    agents = based_on(agents, "0.9")
    assert (agents.held, reported(ordered(TWO, 1), agents).wanted(agents)) == ((BASE,), None)


@pytest.mark.parametrize(
    ("trial", "answers", "last_moment", "code"),
    [
        (None, [], 180, "hung"),
        (Limits(), [], 180, "hung"),
        (Limits(load_seconds=20), [], 20, "hung"),
        (None, [10, 400], 520, "hung"),
        (Limits(), [10, 300], 310, NOT_RECONNECTED),
    ],
)
def test_how_long_the_launcher_waits(trial, answers, last_moment, code):
    watchdog = Watchdog(0, trial)
    for moment in answers:
        watchdog.feed(moment)
    assert (watchdog.overdue(last_moment), watchdog.overdue(last_moment + 1).code) == (None, code)


def test_rare_crashes_are_forgotten():
    crashes, apart = Crashes(), CRASH_WINDOW_SECONDS
    assert not any(crashes.add(CRASHED, n * apart, on_trial=False) for n in (0, 1, 2, 3, 3))
    assert "3 times" in crashes.add(CRASHED, 3 * apart, on_trial=False).message


def test_the_stored_keys_are_those_of_the_first_release():
    agents = refused(InstalledAgents(), ONE, CRASHED, 1)
    (rollback,) = msgspec.to_builtins(agents)["setbacks"]
    assert msgspec.to_builtins(reported(ordered(ONE, 1), agents))["heard"] == (rollback["id"],)
