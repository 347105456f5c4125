"""A Pi's Camera Module, through the real reader and a stand-in for rpicam-vid."""

from contextlib import closing

import psutil
import pytest

from edgefleet_agent.cameras import libcamera
from edgefleet_agent.cameras.reader import Reader
from edgefleet_agent.serving import wire
from tests.support import rpicam_vid
from tests.support.waiting import eventually


def test_frames_arrive_and_the_camera_is_let_go(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", rpicam_vid.install(tmp_path))
    with closing(Reader(wire.OpenCamera("libcamera://0", {"video_size": "200x120"}))) as reader:
        frame, data = reader.next_frame()
        assert frame.frame == wire.RawFrame("i420", 200, 120, yuv="bt601-full")
        assert (data[0], data[-1]) == pytest.approx((80, 228), abs=2)  # Y and V of that red.
        (program,) = psutil.Process(reader.process.pid).children()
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
