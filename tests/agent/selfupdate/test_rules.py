"""What is held against a release of the agent, and for how long."""

import pytest

from edgefleet_agent.selfupdate import orders
from edgefleet_agent.selfupdate.orders import NOT_RECONNECTED, AgentState
from edgefleet_agent.selfupdate.roster import BASE, Roster, based_on, committed, refused, reverted
from edgefleet_agent.selfupdate.vigil import CRASH_WINDOW_SECONDS, Crashes, Vigil
from edgefleet_ota.assignment import Choice, Limits, Order
from edgefleet_ota.messages import Installed, Problem

ONE, TWO = (Installed(it, BASE.target, it * 64) for it in "12")
CRASHED, AWAY = Problem("crashed", "It died."), Problem(NOT_RECONNECTED, "")


def told(release, attempt, state=None, withdrawn=()):
    order = Order(attempt, release.version, (Choice(release.target, release.manifest),))
    return orders.ordered(state or AgentState(), order, withdrawn)


def hearing(state, roster):
    return orders.set_back(state, roster.setbacks[-1], roster)


def test_a_failure_holds_until_the_attempt_changes():
    roster = refused(Roster(), ONE, CRASHED, 1)
    state = hearing(told(ONE, 1), roster)
    assert (state.failure, told(ONE, 1, state).wanted(roster)) == (CRASHED, None)
    again = told(ONE, 2, state)
    assert (again.wanted(roster), again.heard) == (ONE, state.heard)


def test_a_setback_says_nothing_about_a_later_order():
    assert hearing(told(ONE, 2), refused(Roster(), ONE, CRASHED, 1)).failure is None
    assert hearing(told(TWO, 2), reverted(Roster(current=ONE), CRASHED)).failure is None
    assert hearing(told(ONE, 2), reverted(Roster(current=ONE), CRASHED)).failure == CRASHED


def test_one_missed_reconnection_is_forgiven():
    state = hearing(told(ONE, 1), roster := refused(Roster(), ONE, AWAY, 1))
    assert state.wanted(roster) == ONE
    assert hearing(state, refused(roster, ONE, AWAY, 1)).failure == AWAY


def test_a_withdrawal_is_final():
    state = told(ONE, 2, told(ONE, 1, withdrawn=("1",)))
    assert state.wanted(Roster()) is None
    assert orders.describe(state, Roster(current=TWO, previous=ONE)).held == ("base",)


def test_the_way_back_ends_at_the_base():
    roster = committed(committed(Roster(), ONE, rollback=False), TWO, rollback=False)
    assert roster.held == (TWO, ONE, BASE)
    assert committed(roster, ONE, rollback=True).held == (ONE, BASE)
    assert reverted(reverted(roster, CRASHED), CRASHED).held == (BASE,)


def test_an_agent_installed_by_hand_runs_and_stays():
    roster = Roster(base="0.1", current=TWO, previous=ONE)
    assert based_on(roster, "0.1") == roster
    roster = based_on(roster, "0.9")
    assert (roster.held, hearing(told(TWO, 1), roster).wanted(roster)) == ((BASE,), None)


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
    vigil = Vigil(0, trial)
    for moment in answers:
        vigil.hear(moment)
    assert (vigil.overdue(last_moment), vigil.overdue(last_moment + 1).code) == (None, code)


def test_rare_crashes_are_forgotten():
    crashes, apart = Crashes(), CRASH_WINDOW_SECONDS
    assert not any(crashes.add(CRASHED, n * apart, on_trial=False) for n in (0, 1, 2, 3, 3))
    assert "3 times" in crashes.add(CRASHED, 3 * apart, on_trial=False).message
