import av
import numpy as np

from edgefleet_targets import likeness
from edgefleet_targets.preprocess.files import decode_frame
from edgefleet_targets.preprocess.frames import split_frame
from edgefleet_targets.preprocess.preprocessor import to_rgb


def _distinct(frames):
    kept = b""
    for own in map(likeness.fingerprint, frames):
        kept += b"" if likeness.duplicates(own, kept).any() else own
    return len(kept) // likeness.SIDE**2


def test_different_photos_are_no_duplicates_even_in_the_dark(test_data):
    photos = [
        decode_frame(it.read_bytes()) for it in sorted(test_data.glob("photos/calib*/*"))[:80]
    ]
    assert _distinct(photos) == 80
    assert _distinct(split_frame(to_rgb(it) // 5, "rgb") for it in photos) == 80


def test_a_still_scene_is_one_picture_through_noise_and_a_visitor_is_another(test_data):
    with av.open(test_data / "video/visitors.mp4") as video:
        frames = [
            it.to_ndarray(format="rgb24")
            for it, _ in zip(video.decode(video=0), range(100), strict=False)
        ]
    noise = np.random.default_rng(0).normal(0, 6, (10, *frames[0].shape)).astype(np.int16)
    noisy = (frames[0] + noise).clip(0, 255).astype(np.uint8)
    assert _distinct(split_frame(it, "rgb") for it in noisy) == 1
    assert 1 < _distinct(split_frame(it, "rgb") for it in frames) < 50
