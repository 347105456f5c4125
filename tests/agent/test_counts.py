"""How a device counts its cameras' events by the minute."""

import msgspec
import pytest

from edgefleet_agent.cameras.watcher import Watched
from edgefleet_agent.decisions.conversation import BATCH_BYTES
from edgefleet_agent.monitoring.counts import Tallies, reports_of
from edgefleet_agent.state.spool import Spool
from edgefleet_ota.counts import CameraReport, CameraState
from edgefleet_ota.settings.values import Camera
from edgefleet_targets.tasks import Tuning
from edgefleet_targets.tracking.rules import Event, Line, Zone
from tests.support.reports import metrics

EXIT = Line(points=((0.5, 0), (0.5, 1)))
DOOR = Camera(source="rtsp://admin:hunter2@camera/1", model="people", lines={"exit": EXIT})


def _frame(seconds=1, events=0, version="1", camera=DOOR, rule="exit", kind="right"):
    event = Event(type="any", rule=rule, time=0, track=1, label="", box=None, direction=kind)
    return Watched("door", "people", version, seconds, camera, [event] * events)


def test_a_minute_has_its_events_and_only_the_time_that_was_watched():
    tallies = Tallies()
    for now in range(631, 670):
        tallies.add(_frame(events=now % 10 == 0), None, now)
    tallies.add(_frame(seconds=25), None, 694)  # It stalled.
    tallies.add(_frame(seconds=0, events=1), None, 790)  # It was lost.
    tallies.add(_frame(version="2"), None, 791)
    old, new = tallies.take()
    assert (old.start, old.watched) == (600, (30, 14, 0, 0))
    assert old.rules["exit"].kinds == {"right": (2, 1, 0, 1), "left": ()}
    assert (new.version, new.start, new.watched) == ("2", 780, (1,))
    assert tallies.take() == []


@pytest.mark.parametrize(
    ("changes", "tuning", "is_alike"),
    [
        ({"lines": {"exit": EXIT, "other": EXIT}}, None, True),
        ({"source": "rtsp://admin:another@camera/1"}, None, True),
        ({"source": "rtsp://admin:hunter2@camera/2"}, None, False),
        ({"lines": {"exit": Line(points=((0.6, 0), (0.5, 1)))}}, None, False),
        ({"classes": ("dog",)}, None, False),
        ({"max_fps": 1}, None, False),
        ({}, Tuning(score_threshold=0.9), False),
    ],
)
def test_only_what_bears_on_a_rules_counts_changes_its_setup(changes, tuning, is_alike):
    tallies = Tallies()
    tallies.add(_frame(), None, 10)
    tallies.add(_frame(camera=msgspec.structs.replace(DOOR, **changes)), tuning, 11)
    assert (len({it.rules["exit"].setup for it in tallies.take()}) == 1) == is_alike


def test_hours_of_the_most_rules_go_up_whole_and_outlast_metrics_in_a_full_spool(tmp_path):
    zone = Zone(points=((0, 0), (1, 0), (1, 1)), dwell=1)
    zones = {f"{n:064}": zone for n in range(32)}
    camera, tallies = Camera(source="/dev/video0", model="people", zones=zones), Tallies()
    for minute in range(100):
        for rule in zones:
            for kind in ("entered", "left", "dwelt"):
                frame = _frame(events=100, camera=camera, rule=rule, kind=kind)
                tallies.add(frame, None, 60 * minute + 30)
    states = {f"{n:064}": CameraState("é" * 300, 1, 1, 1, "é" * 300) for n in range(16)}
    spool, heard = Spool(tmp_path, capacity=5), 0
    for body in (*reports_of(0, states, tallies.take()), *[metrics(1, 1)] * 5):
        spool.add(body)
    while records := spool.oldest(BATCH_BYTES).records:
        for record in (it for it in records if b'"cameras"' in bytes(it.body)[:20]):
            series = msgspec.json.decode(record.body, type=CameraReport).series
            heard += sum(sum(rule.kinds["left"]) for it in series for rule in it.rules.values())
        spool.forget_through(records[-1].id)
    assert heard == 100 * 32 * 100
