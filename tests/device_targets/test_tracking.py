"""Tracks and rules, on made-up walks through a frame of 1000 by 1000."""

import random

import msgspec
import numpy as np
import pytest

from edgefleet_common.errors import InputError
from edgefleet_targets.tracking.rules import Line, State, Zone
from edgefleet_targets.tracking.scene import Memory, Rules, Scene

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
    first, second = tracks[1]
    assert (tracks[25], tracks[-1], first != second) == ([first, second], [first, second], True)
    assert sorted((it.direction, it.track) for it in events) == [("left", second), ("right", first)]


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


def _stand(scene, start, seconds, *places, size=(1000, 1000)):
    events = []
    for step in range(round(seconds * 10)):
        people = [_person(it) for it in places]
        for it in people:
            it["box"] = [side * size[0] / 1000 for side in it["box"]]
        events += scene.update(ROOM, people, size, start + step / 10)[1]
    return [(it.type, it.track) for it in events]


def _restarted(scene):
    return Scene(msgspec.json.decode(msgspec.json.encode(scene.memory()), type=Memory))


@pytest.mark.parametrize("gap", ["restart", "outage", "two outages", "size"])
def test_who_stays_through_a_gap_is_not_counted_again_and_who_has_gone_leaves(gap):
    scene = Scene()
    assert _stand(scene, 0, 1, 410, 690) == [("entered", 1), ("entered", 2)]
    if gap == "two outages":
        _stand(scene, 2.6, 0.1, 410, 690)
    scene, start = _restarted(scene) if gap == "restart" else scene, 1 if gap == "size" else 5
    size = (500, 500) if gap == "size" else (1000, 1000)
    assert sorted(_stand(scene, start, 4, 530, 100, size=size)) == [("dwelt", 1), ("left", 2)]
    assert _stand(_restarted(scene), 7, 5, 530, 680) == [("entered", 4), ("dwelt", 4)]


def test_a_state_that_changed_during_a_restart_is_told():
    rules, scene, events = Rules(states={"gate": State(debounce=0)}), Scene(), []
    for label in ("shut", "shut", "open"):
        events += scene.update(rules, [{"label": label, "score": 1}], (9, 9), 0)[1]
        scene = _restarted(scene)
    assert [(it.previous, it.label) for it in events] == [("shut", "open")]


def test_someone_who_stands_still_dwells_while_the_model_rests():
    scene, events, asked = Scene(), [], []
    for now in np.arange(0, 10, 0.1).tolist():
        if scene.at_rest(ROOM, now) is None:
            asked.append(now)
            events += scene.update(ROOM, [_person(550)], (1000, 1000), now)[1]
        else:
            events += scene.hold(now)
    assert [(it.type, round(it.time)) for it in events] == [("entered", 0), ("dwelt", 3)]
    assert (asked[:2], 10 <= len(asked) <= 12) == ([0, 0.1], True)
    assert scene.at_rest(Rules(skip_still=False), asked[-1]) is None


def test_a_leap_within_a_zone_is_the_same_stay_but_a_far_newcomer_is_not():
    scene = Scene()
    assert _stand(scene, 0, 1, 560) + _stand(scene, 1, 1, 410) == [("entered", 1)]
    assert sorted(_stand(scene, 2, 2, 690)) == [("entered", 2), ("left", 1)]


@pytest.mark.parametrize("doubt", ["in turn", "at once"])
def test_a_thing_under_two_labels_counts_once_unless_a_rule_tells_them_apart(doubt):
    def labels(step):
        return ["car", "truck"] if doubt == "at once" else ["truck" if step % 8 > 4 else "car"]

    frames = [[_person(200 + 10 * n, label=it) for it in labels(n)] for n in range(60)]
    assert [(it.label, it.track) for it in _watch(DOOR, frames, 15)[1]] == [("car", 1)]
    trucks = Rules(lines={"door": Line(points=DOOR.lines["door"].points, classes=("truck",))})
    assert [it.label for it in _watch(trucks, frames, 15)[1]] == ["truck"]


def test_a_camera_with_a_frame_a_minute_has_stays():
    frames = [[]] * 12 + [[_person(550 + n % 2)] for n in range(20)] + [[]] * 6
    assert [it.type for it in _watch(ROOM, frames, 1 / 60)[1]] == ["entered", "dwelt", "left"]


@pytest.mark.parametrize(
    ("route", "directions"),
    [
        ((), ["right"]),
        ((492, 800), ["right"]),
        ((508, 800), ["right"]),
        ((492, 200), ["right", "left"]),
        ((200, 800), ["right", "right"]),
    ],
)
def test_who_vanishes_just_over_a_line_counts_once(route, directions):
    later = _walk([0, 3], route, 10) if route else []
    frames = [*_walk([0, 3, 4], [200, 510, 510], 10), *[[]] * 30, *later]
    assert [it.direction for it in _watch(DOOR, frames, 10)[1]] == directions


def test_a_thing_that_flickers_on_a_line_never_crosses():
    frames = ([[_person(495)]] * 5 + [[_person(505)]] * 5 + [[]] * 30) * 3
    assert _watch(DOOR, frames, 10)[1] == []


@pytest.mark.parametrize("has_restarted", [False, True])
def test_a_changed_zone_keeps_the_stays_that_it_still_holds(has_restarted):
    scene, events = Scene(), []
    _stand(scene, 0, 1, 410, 690)
    scene = _restarted(scene) if has_restarted else scene
    narrower = Rules(zones={"room": Zone(points=((0.4, 0), (0.6, 0), (0.6, 1), (0.4, 1)))})
    for step in range(10, 30):
        events += scene.update(narrower, [_person(410), _person(690)], (1000, 1000), step / 10)[1]
    assert [(it.type, it.track, it.occupancy) for it in events] == [("left", 2, 1)]


def test_only_what_has_travelled_may_fidget_unseen():
    scene = Scene()
    for step, people in enumerate(_walk([0, 2], [100, 300], 10)):
        scene.update(ROOM, [*people, _person(800, label="table")], (1000, 1000), step / 10)
    assert scene.at_rest(ROOM, 2) == [tuple(people[0]["box"])]


def test_a_rule_that_could_never_count_is_refused():
    cars = Line(points=((0, 0), (1, 1)), classes=("car",))
    with pytest.raises(InputError, match="would count nothing"):
        Rules(classes=("person",), lines={"road": cars}).check()
    with pytest.raises(InputError, match="lie on one line"):
        Rules(zones={"flat": Zone(points=((0, 0), (1, 1), (0.5, 0.5)))}).check()


@pytest.mark.parametrize(("gap", "crossings"), [(3, 1), (3600, 0)])
def test_nobody_crosses_a_line_within_a_zone_during_a_long_outage(gap, crossings):
    rules, scene, events = Rules(lines=DOOR.lines, zones=ROOM.zones), Scene(), []
    for start, place in ((0, 420), (gap, 680)):
        for step in range(10):
            events += scene.update(rules, [_person(place)], (1000, 1000), start + step / 10)[1]
    assert sum(it.type == "crossed" for it in events) == crossings
