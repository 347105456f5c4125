"""What the server makes of a clock that jumps."""

import random

import pytest

from edgefleet_server.domain.timeline import DAY, MAX_STRETCHES, ClockError, Timeline

START, HOUR, YEAR = 1_800_000_000, 3600, 365 * DAY


def run(line, seconds, reading):
    """From a reading on, with a steady clock."""
    line = line.after(line.ran, reading)
    return line.after(line.ran + seconds, reading + seconds)


@pytest.fixture
def line():
    """Of a server that has run for ten days."""
    return run(Timeline.beginning(START), 10 * DAY, START)


def test_with_a_steady_clock_all_the_times_agree(line):
    now = START + 10 * DAY
    assert (line.now, line.trusted, line.age(now - HOUR)) == (now, now, HOUR)
    assert (line.ago(HOUR), line.ago(YEAR)) == (now - HOUR, now - YEAR)


def test_a_jump_ahead_dates_things_but_ages_nothing(line):
    left = line.now
    line = run(line, 300, left + 2 * YEAR)
    assert (line.now, line.trusted) == (left + 2 * YEAR + 300, left + 300)
    assert (line.ago(HOUR), line.age(left - 60)) == (left + 300 - HOUR, 360)
    assert (line.ago(100), line.age(left + YEAR)) == (line.now - 100, 300)

    line = run(line, 0, left + 300)
    assert (line.now, line.trusted) == (left + 300, left + 300)
    assert line.mistakes == (ClockError(left + 2 * YEAR, 2 * YEAR),)


def test_months_switched_off_are_trusted_after_a_day_of_running_even_in_pieces(line):
    back = line.now + 200 * DAY
    for day in range(3):  # Eight hours a day.
        assert line.trusted < back
        line = run(line, 8 * HOUR, back + day * DAY)
    assert line.trusted == back + DAY
    assert line.ago(3 * HOUR) == line.now - 3 * HOUR
    assert line.ago(7 * DAY) == START + 4 * DAY


@pytest.mark.parametrize("reading", [0, START - YEAR, START + 9 * DAY])
def test_a_clock_that_falls_behind_is_passed_over(line, reading):
    left = line.now
    line = run(line, HOUR, reading)
    assert (line.now, line.trusted) == (left + HOUR, left + HOUR)
    line = run(line, 0, left + HOUR)
    assert (line.now, line.behind_since, line.mistakes) == (left + HOUR, None, ())


def test_a_clock_that_stays_behind_is_followed_unless_it_is_at_1970(line):
    left = line.now
    assert run(line, 30 * DAY, 0).now == left + 30 * DAY
    corrected = run(line, 600, left - 600)
    assert (corrected.now, corrected.trusted, corrected.mistakes) == (left, left, ())


def test_a_fleet_founded_under_a_wrong_clock_comes_right():
    line = run(Timeline.beginning(START + YEAR), HOUR, START + YEAR)
    line = run(line, DAY, START + HOUR)
    assert (line.now, line.trusted) == (START + HOUR + DAY,) * 2
    assert line.mistakes == (ClockError(START + YEAR, YEAR),)


@pytest.mark.parametrize("seed", range(5))
def test_no_wrong_clock_of_under_a_day_makes_anything_seem_older_than_it_is(line, seed):
    chance, true = random.Random(seed), line.now
    for _ in range(300):
        true += chance.choice([0, 10, HOUR, 90 * DAY])  # Switched off.
        errors = [chance.choice([-1, 1]) * 10 ** chance.uniform(2, 9) for _ in range(2)]
        for error, seconds in (*((it, chance.uniform(0, HOUR)) for it in errors), (0, DAY)):
            line, true = run(line, seconds, true + error), true + seconds
            assert line.trusted <= true + 0.01
            for age in (3 * HOUR, 7 * DAY, 400 * DAY):
                assert line.ago(age) <= true - age + 0.01
        assert line.now == pytest.approx(true, abs=2)
    assert len(line.stretches) <= MAX_STRETCHES
