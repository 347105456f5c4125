"""Tracks and rules, on made-up walks through a frame of 1000 by 1000."""

import random
from collections import Counter

import numpy as np
import pytest

from edgefleet_targets.tracking.rules import Line, State, Zone
from edgefleet_targets.tracking.scene import Rules, Scene

DOOR = Rules(lines={"door": Line(points=((0.5, 0), (0.5, 0.6)))})
ROOM = Rules(zones={"room": Zone(points=((0.4, 0), (0.7, 0), (0.7, 1), (0.4, 1)), dwell="3s")})


def _person(x, y=300, score=0.9, label="person"):
    return {"label": label, "score": score, "box": [x - 50, y - 120, x + 50, y + 120]}


def _watch(rules, frames, fps):
    scene, tracks, events = Scene(), [], []
    for number, frame in enumerate(frames):
        kept, found = scene.update(rules, frame, (1000, 1000), number / fps)
        tracks.append([it.get("track") for it in kept])
        events += found
    return tracks, events


def _walk(times, places, fps, sway=0):
    chance = random.Random(1)
    xs = np.interp(np.arange(0, times[-1], 1 / fps), times, places)
    return [[_person(float(x) + chance.uniform(-sway, sway))] for x in xs]


@pytest.mark.parametrize("fps", [2, 5, 30])
def test_someone_who_sways_on_a_line_counts_once_each_way(fps):
    frames = _walk([0, 3, 13, 16, 22], [200, 500, 500, 800, 200], fps, sway=12)
    tracks, events = _watch(DOOR, frames, fps)
    assert [(it.type, it.direction, it.track) for it in events] == [
        ("crossed", "right", 1),
        ("crossed", "left", 1),
    ]
    assert events[1].time == pytest.approx(19, abs=0.7)
    assert tracks[1:] == [[1]] * (len(frames) - 1)


@pytest.mark.parametrize(
    ("points", "start", "end", "direction"),
    [
        (((0.5, 1), (0.5, 0)), (200, 500), (800, 500), "right"),
        (((0, 0.5), (1, 0.5)), (500, 200), (500, 800), "down"),
        (((1, 0.5), (0, 0.5)), (500, 800), (500, 200), "up"),
        (((0.5, 0), (0.5, 0.4)), (200, 500), (800, 500), None),  # Past its end.
    ],
)
def test_a_direction_is_as_seen_in_the_picture(points, start, end, direction):
    frames = [[_person(*it)] for it in np.linspace(start, end, 40).tolist()]
    _, events = _watch(Rules(lines={"a": Line(points=points)}), frames, 10)
    assert [it.direction for it in events] == [direction] * bool(direction)


def test_two_who_pass_each_other_keep_their_ids_through_weak_and_missing_boxes():
    frames = []
    for step in range(61):
        behind = [_person(800 - 10 * step, 320, 0.3 if 22 < step < 27 else 0.9)]
        frames.append([_person(200 + 10 * step), *behind * (not 27 <= step <= 33)])
    tracks, events = _watch(DOOR, frames, 15)
    assert (tracks[1], tracks[25], tracks[-1]) == ([1, 2],) * 3
    assert Counter((it.track, it.direction) for it in events) == {(1, "right"): 1, (2, "left"): 1}


def test_a_stay_enters_dwells_once_and_leaves_also_by_vanishing():
    passing = _walk([0, 2, 10, 12], [200, 550, 550, 900], 10)
    passing[50:55] = [[]] * 5
    vanishing = _walk([0, 2, 3], [200, 550, 550], 10)
    _, events = _watch(ROOM, [*passing, *[[]] * 30, *vanishing, *[[]] * 30], 10)
    assert [(it.type, it.track, it.occupancy) for it in events] == [
        *(("entered", 1, 1), ("dwelt", 1, 1), ("left", 1, 0)),
        *(("entered", 2, 1), ("left", 2, 0)),
    ]
    assert events[1].time - events[0].time == pytest.approx(3, abs=0.11)


def test_a_flicker_or_another_class_gives_no_event():
    rules = Rules(zones=ROOM.zones, classes=("person",))
    frames = [[_person(550, label="cat"), *[_person(550)] * (step % 20 == 0)] for step in range(80)]
    assert _watch(rules, frames, 10)[1] == []


def test_a_state_changes_once_its_label_has_lasted():
    labels = ["shut"] * 20 + ["open"] * 3 + ["shut"] * 5 + ["open"] * 20
    frames = [[{"label": it, "score": 0.9}, {"label": "other", "score": 0.1}] for it in labels]
    (event,) = _watch(Rules(states={"gate": State(debounce="1s")}), frames, 10)[1]
    assert (event.type, event.previous, event.label, event.time) == ("changed", "shut", "open", 2.8)
