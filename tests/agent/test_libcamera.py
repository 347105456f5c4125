"""A Pi's Camera Module, through the real reader and a stand-in for rpicam-vid."""

from contextlib import contextmanager

import psutil
import pytest

from edgefleet_agent.cameras import libcamera
from edgefleet_agent.serving import children, wire
from tests.support import rpicam_vid
from tests.support.waiting import eventually


@contextmanager
def reading(source, **options):
    """The reader's process, and its first message."""
    link, theirs = wire.pair()
    with link, theirs, children.spawn("edgefleet_agent.cameras.reader_main", theirs) as reader:
        wire.send(link, wire.NextFrame(source, options))
        yield psutil.Process(reader.pid), *wire.receive(link)
        reader.kill()


def test_frames_arrive_and_the_camera_is_let_go(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", rpicam_vid.install(tmp_path))
    with reading("libcamera://0", video_size="200x120") as (reader, frame, data):
        assert frame.frame == wire.RawFrame("i420", 200, 120, yuv="bt601-full")
        assert (data[0], data[-1]) == pytest.approx((80, 228), abs=2)  # Y and V of that red.
        (program,) = reader.children()
    eventually(lambda: not program.is_running() or program.status() == psutil.STATUS_ZOMBIE, 10)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("libcamera://1", {}, "rpicam-vid stopped: selected camera is not available"),
        ("libcamera://0 --output x", {}, "by its number"),
        ("libcamera://0", {"output": "x"}, "only options"),
    ],
)
def test_a_failure_names_its_cause(tmp_path, monkeypatch, source, options, message):
    monkeypatch.setenv("PATH", rpicam_vid.install(tmp_path))
    with pytest.raises(OSError, match=message):
        next(libcamera.frames(source, options))


def test_a_camera_port_that_is_opened_as_v4l2_points_to_libcamera(tmp_path, monkeypatch):
    monkeypatch.setattr(libcamera, "NODES", tmp_path)
    for node, name in {"video0": "rp1-cfe-csi2_ch0", "video8": "HD Webcam"}.items():
        (tmp_path / node).mkdir()
        (tmp_path / node / "name").write_text(name)
    assert "libcamera://0" in libcamera.advice("/dev/video0")
    assert libcamera.advice("/dev/video8") == libcamera.advice("rtsp://camera/stream") == ""
