import os
import signal
import subprocess
import sys
import time

import pytest

from edgefleet_agent.samples.store import About, Moment, NoRoomError, Room, SampleStore, StoreError
from edgefleet_agent.sharing import Limits
from edgefleet_targets.tasks import Prediction
from tests.support.checkout import PROJECT
from tests.support.releases import MODEL
from tests.support.samples import make_sample
from tests.support.shortages import fill

RED = (Prediction(0, "red", 1.0),)
ROOMY = Room(10**9, 0)
KEEP_ADDING = """
import os, pathlib, sys
from tests.agent.samples.test_store import SampleStore, add
store = SampleStore(pathlib.Path(sys.argv[1]), sys.exit)
while True:
    print(add(store, os.urandom(200_000)), flush=True)
"""


def add(store, data, room=ROOMY, **fields):
    sample = make_sample(None, **fields)
    store.add(About(sample, Moment.now(), Limits()), data, "gist", b"", "run", room)
    return sample.id


def _ids(store):
    return [it.sample.id for _, it in store.page(MODEL, 0, 1000)]


def test_only_what_the_server_has_makes_room_and_labelled_samples_last(tmp_path):
    store, room = SampleStore(tmp_path, pytest.fail), Room(35_000, 0)
    labelled, sent, unsent = (add(store, os.urandom(10_000), room) for _ in range(3))
    with pytest.raises(NoRoomError, match="random has filled"):
        add(store, os.urandom(10_000), room)
    store.label(MODEL, labelled, RED, "me")
    store.note_sent({labelled: 1, sent: 0})
    newest = add(store, os.urandom(10_000), room)
    assert _ids(store) == [labelled, unsent, newest]
    assert store.taken(MODEL, "run") == {"random": 4}


def test_a_label_that_comes_during_an_upload_is_still_sent(tmp_path):
    store = SampleStore(tmp_path, pytest.fail)
    store.label(MODEL, name := add(store, b"data"), RED, "me")
    store.note_sent({name: 0})
    assert (store.waiting(MODEL), store.get(MODEL, name).was_sent) == ([(name, "random")], True)
    store.note_sent({name: 2})  # No such revision was made.
    assert store.waiting(MODEL)


def test_a_deleted_sample_leaves_no_byte(tmp_path):
    store = SampleStore(tmp_path, pytest.fail)
    name, _ = add(store, b"a face" * 100), add(store, b"another")
    store.delete(MODEL, name)
    assert not any(b"a face" in it.read_bytes() for it in tmp_path.iterdir())


def test_damage_is_reported_and_never_passed_on(tmp_path):
    store = SampleStore(tmp_path, (losses := []).append)
    first, second = add(store, b"a picture"), add(store, b"another")
    (path := tmp_path / "samples.db").write_bytes(path.read_bytes().replace(b"a pict", b"a pact"))
    assert (store.get(MODEL, first), store.get(MODEL, second).data) == (None, b"another")
    path.write_bytes(b"rubbish" * 1000)
    with pytest.raises(StoreError):
        store.totals()
    assert (len(losses), [add(store, b"new")]) == (2, _ids(store))
    store.delete(MODEL)
    assert list(tmp_path.iterdir()) == [path]


def test_a_full_disk_refuses_new_samples_and_keeps_the_old(small_disk):
    store = SampleStore(small_disk, pytest.fail)
    name = add(store, data := os.urandom(100_000))
    with pytest.raises(NoRoomError, match="updates need the rest"):
        add(store, b"more", Room(10**9, 200 * 10**6))
    fill(small_disk)
    with pytest.raises(StoreError):
        store.label(MODEL, name, RED, "me")
    assert (store.get(MODEL, name).data, store.labelled(MODEL)) == (data, [])


@pytest.mark.slow
def test_a_kill_at_any_moment_loses_no_sample_that_was_acknowledged(tmp_path):
    told = []
    for turn in range(20):
        command = [sys.executable, "-c", KEEP_ADDING, tmp_path]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=PROJECT) as adder:
            told.append(adder.stdout.readline())
            time.sleep(turn / 500)
            adder.send_signal(signal.SIGKILL)
            told += adder.stdout.readlines()
    store = SampleStore(tmp_path, pytest.fail)
    assert all(store.get(MODEL, it.strip()) for it in told)
