"""What a device times, what it makes of the runs, and how it moves to a better artifact."""

import random

from msgspec.structs import replace

from edgefleet_agent.decisions import install, lifecycle, timing
from edgefleet_agent.decisions.device_state import recorded_status
from edgefleet_agent.decisions.lifecycle import Event, ModelState, Phase
from edgefleet_agent.decisions.timing import Pair, Runs
from edgefleet_ota.assignment import Choice, Order
from edgefleet_ota.messages import Installed, Problem

OLD, SMALL, FAST, NEXT = (
    Installed(version, target, letter * 64)
    for version, target, letter in [
        ("1", "small", "a"),
        ("2", "small", "b"),
        ("2", "fast", "c"),
        ("3", "fast", "d"),
    ]
)


def race(ratio, seed):
    """A noisy device, which also slows to half its speed while the contender runs."""
    chance = random.Random(seed)

    def pairs(ratio, slowing):
        speeds = (20 * (1 + slowing * at / 20) for at in range(20))
        return [
            Pair(*(ms * chance.lognormvariate(0, 0.1) for ms in (it, it * ratio))) for it in speeds
        ]

    return timing.figures(Runs("a", 0, 0, pairs(1, 0)), [Runs("b", 0, 0, pairs(ratio, 1))])


def test_noise_and_drift_choose_nothing_and_hide_no_real_gain():
    assert not any(a.beats(b) or b.beats(a) for a, b in (race(1, it) for it in range(200)))
    assert all(b.beats(a) for a, b in (race(0.65, it) for it in range(200)))


def test_a_users_own_count_of_threads_is_the_only_one_timed():
    assert timing.thread_counts(8, 0) == [0, 8, 4, 1]
    assert [timing.thread_counts(8, 3), timing.thread_counts(1, 0)] == [[3], [0]]


def test_a_far_slower_contender_is_dropped_after_a_few_runs():
    assert timing.has_enough([Pair(5, 200)] * 3)
    assert not timing.has_enough([Pair(200, 200)] * 8)


def installed(model, attempt, *artifacts):
    choices = tuple(Choice(it.target, it.manifest, 2 * (it == FAST)) for it in artifacts)
    model = lifecycle.ordered(model, Order(attempt, artifacts[0].version, choices), ())
    return lifecycle.switched(
        lifecycle.step(model, Event.FETCHED), install.candidates(model)[0], None
    )


def moved():
    model = lifecycle.committed(installed(ModelState(), 1, OLD))
    return installed(lifecycle.committed(installed(model, 2, SMALL)), 2, FAST, SMALL)


def test_a_better_artifact_is_on_trial_also_after_a_power_cut():
    model = lifecycle.restarted(moved())
    assert (model.phase, model.held) == (Phase.TRIAL, (FAST, SMALL, OLD))
    assert (recorded_status(model).previous, recorded_status(model).held) == ("1", ("1",))
    assert lifecycle.committed(model).held == (FAST, OLD)


def test_going_back_from_it_is_no_failure_of_the_release_and_is_not_undone():
    model = lifecycle.rolled_back(moved(), SMALL, Problem("errors", "It fails."))
    assert (model.phase, model.held, model.failure) == (Phase.STEADY, (SMALL, OLD), None)
    assert lifecycle.ordered(model, model.order, ()) == model


def test_a_withdrawal_during_that_trial_leaves_neither_artifact_to_fall_back_on():
    model = moved()
    assert lifecycle.ordered(model, model.order, ("2",)).fallbacks == (OLD,)


def test_a_fallback_keeps_its_threads():
    model = installed(replace(lifecycle.committed(moved()), untried=False), 3, NEXT)
    assert (model.fallbacks[0], model.threads) == (FAST, {FAST.manifest: 2})


def test_a_winner_that_is_still_on_trial_is_no_fallback_for_the_next_release():
    assert installed(moved(), 3, NEXT).fallbacks == (SMALL,)


def test_a_move_that_cannot_be_made_is_no_failure_of_the_release():
    model = lifecycle.committed(installed(ModelState(), 1, SMALL))
    choices = tuple(Choice(it.target, it.manifest) for it in (FAST, SMALL, OLD))
    model = lifecycle.ordered(model, replace(model.order, choices=choices), ())
    assert install.candidates(model) == [FAST]
    model = lifecycle.failed(model, Problem("tampered", "It is damaged."))
    assert (model.phase, model.failure, model.repair_failure) == (Phase.STEADY, None, None)
    assert (model.current, model.fallback_reason) == (SMALL, "It is damaged.")
