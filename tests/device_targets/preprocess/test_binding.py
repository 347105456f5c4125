"""The binding must refuse any job that would take the pass outside a buffer."""

import sys
import threading

import numpy as np
import pytest

from edgefleet_targets.preprocess import Preprocessor, _native

SAMPLES = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)


def taking(*first, taps=1):
    n = len(first)
    return np.int32(first), np.full(n, taps, np.int32), np.full((n, 1), 1 << 14, np.int16)


def plane(samples=SAMPLES, picks=b"\0\1\2", y=None, x=None):
    return [(samples, picks, y or taking(0, 3), x or taking(1, 2))]


def job(**changes):
    return {
        "kernel": "scalar",
        "planes": plane(),
        "matrix": None,
        "picks": b"\0\1\2",
        "table": np.tile(np.arange(256, dtype=np.uint8), (3, 1)),
        "pad": 0,
        "corner": (0, 0),
        "planar": False,
        "out": np.zeros((2, 2, 3), np.uint8),
    } | changes


def test_the_unchanged_job_runs():
    good = job()
    _native.run(*good.values())
    np.testing.assert_array_equal(good["out"], SAMPLES[[0, 3]][:, [1, 2]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": "mmx"}, "no such kernels"),
        ({"planes": []}, "1 to 3 channels"),
        ({"planes": plane() * 2}, "1 to 3 channels"),
        ({"planes": plane() * 4}, "too many planes"),
        ({"planes": plane(y=taking(0, 4))}, "outside the picture"),
        ({"planes": plane(x=taking(-1, 0))}, "outside the picture"),
        ({"planes": plane(x=taking(0, 1, taps=2))}, "outside the picture"),
        ({"planes": plane(x=taking(0, 1, 2))}, "does not fit"),
        ({"planes": plane(picks=b"\0") + plane(picks=b"\0", x=taking(0))}, "differ in length"),
        ({"planes": plane(picks=b"\0\1\3")}, "no such byte"),
        ({"planes": plane(samples=SAMPLES[:, ::-1])}, "gaps"),
        ({"planes": plane(samples=SAMPLES[0])}, "wrong rank"),
        ({"matrix": np.zeros((4, 4), np.int32)}, "a matrix"),
        ({"matrix": np.zeros((1, 4), np.int32)}, "no such channel"),
        ({"picks": b"\0\1"}, "differ in channels"),
        ({"table": np.zeros((3, 255), np.uint8)}, "differ in channels"),
        ({"corner": (1, 0)}, "does not fit"),
        ({"corner": (0, -1)}, "outside the output"),
        ({"out": np.zeros((2, 2, 3), np.float32)}, "wrong rank, type"),
    ],
)
def test_a_job_that_does_not_add_up_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        _native.run(*job(**change).values())


def test_other_threads_run_during_the_pass():
    prepare = Preprocessor(size=(640, 640), filter="bicubic", kernel="scalar")
    frame = np.zeros((3000, 3000, 3), np.uint8)
    seen, inside, done = [], [], threading.Event()

    def watch():
        while not done.wait(0.0005):
            seen.append(bool(inside))

    def note_the_call(_frame, event, function):
        if function is _native.run:
            inside[:] = [True] if event == "c_call" else []

    watcher = threading.Thread(target=watch)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # The watcher now runs only when the GIL is given up.
    watcher.start()
    sys.setprofile(note_the_call)
    try:
        for _ in range(5):
            prepare(frame)
    finally:
        sys.setprofile(None)
        sys.setswitchinterval(interval)
        done.set()
        watcher.join()
    assert any(seen)
