import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgefleet_common.errors import InputError
from edgefleet_server.intake.clones import Verdict, identify_run
from edgefleet_server.rollouts.waves import Candidate, divide, wave_ends


@given(st.lists(st.tuples(st.sampled_from("abc"), st.booleans()), min_size=1, max_size=40))
def test_every_device_has_a_wave_and_the_first_covers_every_target(kinds):
    fleet = [Candidate(str(number), *kind) for number, kind in enumerate(kinds)]
    placed = divide(fleet, ["1", "25%"], "seed")
    assert placed.keys() == {it.device for it in fleet}
    assert set(placed.values()) == set(range(max(placed.values()) + 1))
    first = [it for it in fleet if placed[it.device] == 0]
    assert sorted(it.target for it in first) == sorted({it.target for it in fleet})
    assert all(
        it.online or not any(o.online for o in fleet if o.target == it.target) for it in first
    )


def test_waves_as_people_type_them():
    assert wave_ends([" 1", "12.5 %", "100%"], 80) == [1, 10, 80, 80]


@pytest.mark.parametrize("waves", [[], ["0"], ["101%"], ["1.5"], ["x"], ["50%", "25%"], ["1"] * 21])
def test_waves_that_make_no_sense_are_refused(waves):
    with pytest.raises(InputError):
        wave_ends(waves, 10)


def _verdicts(messages):
    seen, speaking, verdicts = (), None, []
    for instance, counter in messages:
        seen, verdict = identify_run(seen, instance, counter, speaking)
        speaking = instance if verdict is Verdict.CURRENT else speaking
        verdicts.append(verdict)
    return verdicts


def test_of_two_instances_that_take_turns_the_later_is_the_clone():
    verdicts = _verdicts(("ab"[turn % 2], turn) for turn in range(12))
    assert set(verdicts[::2]) == {Verdict.CURRENT}
    assert verdicts[-1] is Verdict.CLONE


def test_late_messages_around_a_restart_are_no_clone():
    verdicts = _verdicts([("a", 1), ("b", 0), ("a", 3), ("b", 1), ("a", 2), ("b", 1), ("b", 2)])
    assert Verdict.CLONE not in verdicts
    assert verdicts.count(Verdict.LATE) == 2
