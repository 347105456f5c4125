import av
import numpy as np
import pytest

from edgefleet_builder.data.videos import read_video
from edgefleet_common.errors import InputError
from edgefleet_targets.preprocess.files import decode_picture


@pytest.fixture
def read(tmp_path):
    """Reads beside a clip of 3 s, whose frames brighten by 80 levels a second."""
    with av.open(tmp_path / "door #2.MP4", "w", "mp4") as clip:
        stream = clip.add_stream("libx264", 10, width=64, height=32)
        for level in range(0, 240, 8):
            pixels = np.full((32, 64, 3), level, np.uint8)
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        clip.mux(stream.encode(None))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile 'door.mp4'\n")
    return lambda written: read_video(written, tmp_path, "calibration", tmp_path)


@pytest.mark.parametrize(
    ("span", "start", "end"), [("", 0, 3), ("#t=1,2", 1, 2), ("#t=1.5", 1.5, 3), ("#t=,1", 0, 1)]
)
def test_a_span_gives_five_frames_a_second(read, span, start, end):
    data = read(f"door #2.MP4{span}")
    levels = [decode_picture(it.read()).mean() for it in data.samples]
    assert levels == pytest.approx(80 * np.arange(start, end - 0.01, 0.2), abs=4)
    assert data.holds_pictures


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("door #2.MP4#t=2,1", "is no span"),
        ("door #2.MP4#1:30", "is no span"),
        ("door #2.MP4#t=9", "no frame from 9 s on"),
        ("list.mp4", "Cannot read .* as a video"),
        ("other.mp4#t=1", "Cannot find"),
    ],
)
def test_what_is_no_video_is_named(read, written, said):
    with pytest.raises(InputError, match=said):
        read(written)
