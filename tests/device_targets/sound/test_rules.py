import pytest

from edgefleet_targets.tracking.scene import Rules, Scene
from edgefleet_targets.tracking.sounds import SoundRule


def hear(windows, scene=None, start=0, **keys):
    """A window every half second. A digit is the dog's score in tenths, and a dot is lost."""
    rules, scene = Rules(sounds={"dog": SoundRule(classes=("dog",), **keys)}), scene or Scene()
    events, gap = [], False
    for n, mark in enumerate(windows):
        if mark != ".":
            listed = [{"label": "wind", "score": 0.95}, {"label": "dog", "score": int(mark) / 10}]
            events += scene.update(rules, listed, (1, 1), start + n / 2, after_gap=gap)[1]
        gap = mark == "."
    return [(it.type, it.time) for it in events]


@pytest.mark.parametrize(
    ("windows", "keys", "events"),
    [
        ("090090009" + "0000", {}, [("heard", 0.5), ("ended", 4)]),
        ("09000090", {}, [("heard", 0.5), ("ended", 0.5), ("heard", 3)]),
        ("0440", {}, []),
        ("0440", {"threshold": 0.3}, [("heard", 0.5)]),
        ("99099099", {"debounce": "1s"}, []),
        ("9909990", {"debounce": "1s"}, [("heard", 1.5)]),
        ("9....9", {"debounce": "1s"}, []),
        ("9.........9", {}, [("heard", 0)]),
    ],
)
def test_a_sound_gives_one_event_however_it_flickers(windows, keys, events):
    assert hear(windows, **keys) == events


def test_a_sound_that_goes_on_over_a_restart_is_not_heard_again():
    hear("099", before := Scene())
    assert hear("990000", Scene(before.memory()), start=60) == [("ended", 60.5)]
