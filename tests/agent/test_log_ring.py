import logging
import time
from unittest.mock import Mock

import pytest

from edgefleet_agent import logs
from edgefleet_agent.logs import MAX_FILE_BYTES, LogRing
from edgefleet_agent.state import events
from edgefleet_ota.commands import MAX_LINES, LogQuery


@pytest.fixture
def log(tmp_path):
    (logger := logging.Logger("ring")).addHandler(LogRing(tmp_path))
    return logger


def _texts(ring, **query):
    return [it.text for it in ring.read(LogQuery(**query))]


def test_it_is_bounded_and_outlasts_a_cut_in_mid_line(log, tmp_path):
    for number in range(2000):
        log.warning("%d %s", number, "x" * 5000 * (number % 2))
    assert sum(it.stat().st_size for it in tmp_path.iterdir()) < 2.1 * MAX_FILE_BYTES
    assert len("".join(_texts(log.handlers[0], lines=MAX_LINES))) <= 2 * MAX_FILE_BYTES
    with (tmp_path / "log").open("ab") as file:
        file.write(b'\n[12,"in')
    log.warning("after")
    assert [it[:5] for it in _texts(LogRing(tmp_path), lines=3)] == ["1998 ", "1999 ", "after"]


def test_it_keeps_no_exceptions_message_and_no_login(log):
    try:
        int("the patient's name")
    except ValueError:
        log.exception("It failed on rtsp://me:hunter2@cam/1.")
    (text,) = _texts(log.handlers[0])
    assert text.startswith("It failed on rtsp://***@cam/1. ValueError at test_log_ring.py:")
    assert "patient" not in text


def test_following_goes_on_after_the_clock_is_set_back(log):
    (ring,) = log.handlers
    for created, text in ((2e9, "first"), (1e9, "second")):
        ring.emit(logging.makeLogRecord({"msg": text, "created": created, "levelname": "INFO"}))
    assert _texts(ring, after=2 * 10**15) == ["second"]


def test_since_goes_by_the_time_that_has_passed_whatever_the_clock_said(tmp_path, monkeypatch):
    def write(text, boot, uptime, clock):
        (tmp_path / "boot").write_text(boot)
        monkeypatch.setattr(logs, "_BOOT_ID", tmp_path / "boot", raising=False)
        monkeypatch.setattr(time, "clock_gettime", lambda _: uptime)
        record = logging.makeLogRecord({"msg": text, "created": clock, "levelname": "INFO"})
        (ring := LogRing(tmp_path)).emit(record)
        return ring

    now = time.time()
    write("an earlier boot", "a", 5000, now + 10**6)
    write("long ago", "b", 10, now + 10**6)
    write("just now, in 1970", "b", 3500, 3500)
    ring = write("now", "b", 3600, now)
    assert _texts(ring, since_seconds=600) == ["just now, in 1970", "now"]
    assert len(_texts(ring, since_seconds=4000)) == 4


def test_trouble_is_logged_as_a_warning_for_each_camera(log, monkeypatch):
    monkeypatch.setattr(events, "log", log)
    log.setLevel("WARNING")
    log.handlers[0].addFilter(logs.RepeatFilter())
    report = events.Events(Mock(), Mock()).report
    report("committed", "It passed its trial.", "birds", "1")
    for name in "abcdefg":
        report("camera_lost", name, camera=name)
    assert _texts(log.handlers[0]) == list("abcdefg")
