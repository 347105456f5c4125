import json
from types import SimpleNamespace

import pytest

from edgefleet_agent.cameras.watcher import Watcher
from edgefleet_agent.outputs.store import EventStore, NewEvent
from edgefleet_agent.serving.call import Reply
from edgefleet_agent.serving.wire import Captured, RawFrame
from edgefleet_ota.settings.values import Camera
from edgefleet_targets.tracking.rules import State
from tests.support.releases import MODEL, make_release
from tests.support.shortages import fill
from tests.support.waiting import eventually


def _ids(store, after=0):
    return [it["id"] for it in store.after(after, 100)]


def test_it_keeps_the_newest_and_a_new_output_starts_at_the_end(tmp_path):
    store = EventStore(tmp_path, capacity=3)
    assert store.keep_outputs({"a"}) == {"a": 0}
    store.add(NewEvent({"n": n}) for n in range(5))
    store.note_sent("a", 4)
    again = EventStore(tmp_path)
    assert (_ids(again), again.keep_outputs({"a", "b"})) == ([3, 4, 5], {"a": 4, "b": 5})


def test_events_wait_for_a_full_disk_and_get_their_ids_afterwards(small_disk):
    (store := EventStore(small_disk)).add([NewEvent({"n": 1})])
    fill(small_disk)
    store.add([NewEvent({"n": 2})])
    assert _ids(store) == [1]
    (small_disk / "filler").unlink()
    store.flush()
    assert store.after(1, 10) == [{"id": 2, "n": 2}]


def test_after_damage_no_id_is_used_again(tmp_path):
    (store := EventStore(tmp_path)).add([NewEvent({"n": 1})])
    (tmp_path / "events.db").write_bytes(b"rubbish" * 1000)
    store.add([NewEvent({"n": 2}), NewEvent({"n": 3})])
    store.flush()
    assert [it["n"] for it in store.after(1, 10)] == [2, 3]


def test_each_camera_keeps_its_newest_pictures_within_its_quota(tmp_path):
    store = EventStore(tmp_path)
    store.add([NewEvent({"camera": "yard"}, b"y" * 90, 100)])
    for number in range(2, 7):
        store.add(
            [NewEvent({"camera": "door"}, bytes([number]) * 40, 100)], {"door": b"%d" % number}
        )
    again = EventStore(tmp_path)
    assert [it["id"] for it in again.after(0, 10) if "picture" in it] == [1, 5, 6]
    assert (again.picture(4), again.picture(5), again.memory("door")) == (None, b"\5" * 40, b"6")
    store.add([NewEvent({"camera": "door"})])
    assert [it["id"] for it in again.after(0, 10) if "picture" in it] == [1]


def test_pictures_leave_a_small_disks_room_to_updates(small_disk):
    (store := EventStore(small_disk)).add([NewEvent({"camera": "door"}, b"jpeg", 100)])
    assert store.after(0, 10) == [{"id": 1, "camera": "door"}]


@pytest.mark.parametrize("loss", ["damage", "deletion", "damage at the start"])
def test_an_output_gets_what_follows_a_lost_file_also_after_a_restart(tmp_path, loss):
    (store := EventStore(tmp_path)).keep_outputs({"a"})
    store.add([NewEvent({"n": 1})])
    (tmp_path / "events.db").write_bytes(b"rubbish" * 1000 * (loss != "deletion"))
    if loss == "damage at the start":
        EventStore(tmp_path).keep_outputs({"a"})
        store = EventStore(tmp_path)
    store.add([NewEvent({"n": 2})])
    store.flush()
    again = EventStore(tmp_path)
    (event,) = again.after(again.keep_outputs({"a"})["a"], 10)
    assert (event["n"], event["id"] > 1) == (2, True)


def test_a_wipe_leaves_no_picture_and_no_id_to_use_again(tmp_path):
    event = NewEvent({"camera": "door"}, b"secret", 100)
    (store := EventStore(tmp_path)).add([event] * 2)
    (tmp_path / "events.damaged").write_bytes(b"secret")
    (retired := EventStore(tmp_path)).wipe()
    retired.add([event])
    assert not any(b"secret" in it.read_bytes() for it in tmp_path.iterdir())
    (store := EventStore(tmp_path)).add([event])
    assert _ids(store) == [3]


def test_a_lower_quota_gives_the_disk_back(tmp_path):
    (store := EventStore(tmp_path)).add([NewEvent({"camera": "door"}, bytes(10**6), 10**7)] * 3)
    store.add([NewEvent({"camera": "door"})])
    assert (tmp_path / "events.db").stat().st_size < 10**5


def test_a_picture_that_was_on_its_way_as_its_camera_was_removed_goes_too(tmp_path):
    (store := EventStore(tmp_path)).limit_pictures({})
    store.add([NewEvent({"camera": "door"}, b"secret", 100)])
    store.limit_pictures({})
    assert b"secret" not in (tmp_path / "events.db").read_bytes()


@pytest.mark.slow
def test_pictures_follow_the_settings_without_a_further_event(site):
    def kept():
        return [it["camera"] for it in store.after(0, 20) if "picture" in it]

    agent, names = site.add(), ("off", "lower", "none", "gone")
    site.client.publish(make_release(site.folder, "1"))
    camera = {
        "source": "rtsp://127.0.0.1:1/",
        "model": MODEL,
        "keep_pictures": "1M",
        "enabled": False,
    }
    values = {f"cameras.{name}.{key}": it for name in names for key, it in camera.items()}
    site.client.wait_for_settings(site.client.set_settings(values)["change"]["id"])
    store = agent.device.outputs.store
    store.add(NewEvent({"camera": it}, bytes(60_000), 10**6) for it in names * 2)
    lower = {"cameras.lower.keep_pictures": "100k", "cameras.none.keep_pictures": 0}
    site.client.set_settings(lower, unset=["cameras.gone"])
    eventually(lambda: kept() == ["off", "off", "lower"])
    assert len(_ids(store)) == 8


def test_a_state_that_first_changes_during_a_restart_is_told(tmp_path):
    camera = Camera(source="clip.mp4", model="gate", states={"gate": State(debounce=0)})
    seen = Captured(RawFrame("rgb", 9, 9), 0, 0, "software", True)
    for label in ("shut", "open"):
        body = json.dumps([{"label": label, "score": 1}]).encode()
        answer, installed = SimpleNamespace(key="predictions"), SimpleNamespace(version="1")
        reply = Reply("id", installed, answer, body)
        Watcher("door", EventStore(tmp_path), lambda _: None).watch(camera, seen, reply, None)
    (event,) = EventStore(tmp_path).after(0, 10)
    assert (event["previous"], event["label"]) == ("shut", "open")
