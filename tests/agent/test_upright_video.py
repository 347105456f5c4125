"""A video whose header says to turn or mirror it reaches the model as a player would show it."""

import av
import numpy as np
import pytest
from PIL import Image

from edgefleet_agent.cameras.pixels import planes_of

ONE = 65536
TURNS = {
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


def stored_picture():
    pixels = np.full((32, 64, 3), 40, np.uint8)
    pixels[:16, :16] = 200, 90, 40
    return Image.fromarray(pixels)


def frames_of_clip(path, a, b, c, d):
    with av.open(path, "w") as clip:
        stream = clip.add_stream("libx264", 5, width=64, height=32)
        for frame in (*(av.VideoFrame.from_image(stored_picture()) for _ in range(3)), None):
            clip.mux(stream.encode(frame))
    upright, turned = (
        np.array([p * ONE, q * ONE, 0, r * ONE, s * ONE, 0, 0, 0, 2**30], ">i4").tobytes()
        for p, q, r, s in ((1, 0, 0, 1), (a, b, c, d))
    )
    movie, _, track = path.read_bytes().rpartition(upright)
    path.write_bytes(movie + turned + track)
    with av.open(path) as clip:
        return [planes_of(frame) for frame in clip.decode(video=0)]


@pytest.mark.parametrize("matrix", TURNS)
def test_every_frame_is_turned_as_the_header_says(tmp_path, matrix):
    wanted = stored_picture().transpose(TURNS[matrix])
    frames = frames_of_clip(tmp_path / "clip.mp4", *matrix)
    assert len(frames) == 3
    for frame, (pixels,) in frames:
        assert (frame.width, frame.height) == wanted.size
        assert np.abs(pixels.astype(int) - np.asarray(wanted)).mean() < 4


def test_an_upright_video_is_not_converted(tmp_path):
    (frame, planes), *_ = frames_of_clip(tmp_path / "clip.mp4", 1, 0, 0, 1)
    assert (frame.width, frame.height, frame.format) == (64, 32, "i420")
    assert [it.shape for it in planes] == [(32, 64), (16, 32), (16, 32)]
