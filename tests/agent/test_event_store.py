from edgefleet_agent.outputs.store import EventStore, NewEvent
from tests.support.shortages import fill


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
