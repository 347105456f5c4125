"""How a camera's frames are decoded, skipped and handed on."""

import io
import os
import time
from contextlib import closing

import av
import numpy as np
import pytest

from edgefleet_agent.cameras import decoder as decoding
from edgefleet_agent.cameras.board_decoders import board_decoders
from edgefleet_agent.cameras.decoder import Decoder
from edgefleet_agent.cameras.motion import Motion
from edgefleet_agent.cameras.pixels import as_frame, as_rgb
from edgefleet_agent.cameras.reader import Reader
from edgefleet_agent.cameras.stream_clock import StreamClock
from edgefleet_agent.serving.wire import OpenCamera, shared_memory_of
from edgefleet_targets.preprocess.frames import split_frame
from tests.support.walker import room, video_frame

COUNT = 40


def _clip(codec="libx264", size=(160, 120), **options):
    with av.open(file := io.BytesIO(), "w", "matroska") as clip:
        stream = clip.add_stream(codec, 10, options, width=size[0], height=size[1])
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for frame in (*(video_frame((it + 5) / 50, size) for it in range(COUNT)), None):
            clip.mux(stream.encode(frame))
    return file.getvalue()


def _decode(clip, endings=(), demand=lambda: (0, 0)):
    """The decoder, and the number of each frame that it gives, each checked against its pixels."""
    with av.open(io.BytesIO(clip)) as container:
        decoder, numbers = Decoder(stream := container.streams.video[0], endings, demand), []
        for frame in (it for packet in container.demux(stream) for it in decoder.decode(packet)):
            numbers.append(round(frame.pts / 100))
            wanted = room((numbers[-1] + 5) / 50, (frame.width, frame.height))
            assert np.abs(as_rgb(as_frame(frame), 999) - wanted.astype(int)).mean() < 3
    return decoder, numbers


PLAIN = {"g": "10", "bf": "0", "sc_threshold": "0"}
WITH_B_FRAMES = PLAIN | {"bf": "3", "b_strategy": "0"}


def test_rows_with_padding_are_packed_rightly():
    assert _decode(_clip(size=(150, 98)))[1] == list(range(COUNT))


def test_only_what_a_slow_taker_needs_is_decoded():
    assert _decode(_clip(**PLAIN), demand=lambda: (0.5, 0))[1] == list(range(COUNT))
    assert _decode(_clip(**PLAIN), demand=lambda: (1, 0))[1] == [*range(11), 20, 30]
    assert _decode(_clip("mjpeg"), demand=lambda: (60, time.monotonic() + 60))[1] == [0]
    numbers = _decode(_clip(**WITH_B_FRAMES), demand=lambda: (1, 0))[1]
    assert (len(numbers) < 0.7 * COUNT, max(np.diff(numbers)) <= 4) == (True, True)


def test_after_skipping_it_waits_for_a_key_frame():
    periods = iter([1] * 30)
    numbers = _decode(_clip(**PLAIN), demand=lambda: (next(periods, 0), 0))[1]
    assert numbers[:11] == list(range(11))
    assert numbers[-10:] == list(range(30, COUNT))
    assert numbers[11] == 20


@pytest.mark.parametrize(("codec", "lost"), [("mjpeg", [14]), ("libx264", range(14, 20))])
def test_a_damaged_packet_does_not_end_the_stream(codec, lost):
    with av.open(io.BytesIO(clip := _clip(codec, **PLAIN))) as container:
        packet = [bytes(it) for it in container.demux(video=0)][14]
    damaged = clip.replace(packet, b"\xfe" * len(packet))
    assert _decode(damaged)[1] == [it for it in range(COUNT) if it not in lost]


def test_a_boards_decoder_that_is_not_there_falls_back_and_says_so():
    decoder, numbers = _decode(_clip(), ["v4l2m2m"])
    assert decoder.name.startswith("software, because h264_v4l2m2m did not open")
    assert numbers == list(range(COUNT))


class _Board:
    """FFmpeg's software decoder, in the place of a board's."""

    name = "h264_v4l2m2m"

    def __init__(self, fault):
        self._own, self._fault, self._count = av.CodecContext.create("h264", "r"), fault, 0

    def open(self):
        self._own.extradata = self.extradata

    def decode(self, packet):
        self._count += 1
        if self._fault == "stops" and self._count == 15:
            raise av.error.InvalidDataError(1, "Invalid data")
        frames = [it.reformat(format="nv12") for it in self._own.decode(packet)]
        for frame in frames * (self._fault == "green"):
            frame.planes[1].update(bytes(frame.planes[1].buffer_size))
        return frames


@pytest.mark.parametrize(
    ("fault", "name", "lost"),
    [
        (None, "h264_v4l2m2m", ()),
        ("green", "software, because h264_v4l2m2m gave another picture", ()),
        ("stops", "software, because h264_v4l2m2m failed: Invalid data", range(14, 20)),
    ],
)
def test_a_boards_decoder_serves_only_while_it_is_right(monkeypatch, fault, name, lost):
    monkeypatch.setattr(decoding, "open_decoder", lambda _: _Board(fault))
    decoder, numbers = _decode(_clip(**PLAIN), ["v4l2m2m"])
    assert (decoder.name, numbers) == (name, [it for it in range(COUNT) if it not in lost])


def test_a_webcam_is_no_decoder(tmp_path):
    for node, name, found in (("0", "HD Webcam", ()), ("10", "bcm2835-codec-decode", ("v4l2m2m",))):
        (folder := tmp_path / f"sys/class/video4linux/video{node}").mkdir(parents=True)
        (folder / "name").write_text(name)
        assert board_decoders(tmp_path) == found


def test_noise_and_fidgeting_are_no_motion_but_creeping_and_a_small_newcomer_are():
    chance, motion, box = np.random.default_rng(0), Motion(), [(560, 180, 720, 540)]

    def has_moved(pixels, tracked=box):
        noisy = (pixels + chance.normal(0, 8, pixels.shape)).clip(0, 255).astype(np.uint8)
        return motion.has_moved(split_frame(noisy, "rgb"), tracked)

    standing, waving, joined = (room(0.5, (1280, 720)) for _ in range(3))
    waving[200:250, 580:620], joined[40:60, 40:60] = 250, (90, 90, 140)
    assert [has_moved(it) for it in (standing, standing, waving)] == [True, False, False]
    assert [has_moved(it) for it in (joined, joined, standing)] == [True, False, True]
    assert has_moved(standing, None)
    creeping = [has_moved(room(0.5 + pixels / 1280, (1280, 720))) for pixels in (1, 6, 12, 18)]
    assert (creeping[0], any(creeping)) == (False, True)


def test_a_frame_that_is_held_stays_as_it_is_and_one_that_is_not_gives_up_its_memory(tmp_path):
    (tmp_path / "clip.mkv").write_bytes(_clip())

    def file_of(data):
        return os.fstat(shared_memory_of(data).descriptor).st_ino

    with closing(Reader(OpenCamera(str(tmp_path / "clip.mkv"), {}))) as reader:
        _, held = reader.next_frame()
        before, (_, second) = bytes(held), reader.next_frame()
        assert bytes(held) == before != bytes(second)
        used = file_of(second)
        del second
        assert file_of(reader.next_frame()[1]) == used != file_of(held)


def test_frames_that_arrive_in_bursts_keep_their_own_pace_and_odd_stamps_do_no_harm():
    clock, stamps = StreamClock(), np.arange(600) / 10
    arrivals = 50 + np.ceil(stamps * 1.01)  # Ten at a time, from a camera whose clock is slow.
    times = [clock.time_of(*it) for it in zip(stamps, arrivals, strict=True)]
    assert np.diff(times) == pytest.approx(0.1, abs=0.03)
    assert times[-1] == pytest.approx(arrivals[-1], abs=1)
    assert [clock.time_of(*it) for it in ((0, 120), (9000, 121), (None, 122))] == [120, 121, 122]
