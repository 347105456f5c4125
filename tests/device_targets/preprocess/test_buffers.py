import numpy as np
import pytest

from edgefleet_common.errors import InputError
from edgefleet_targets.preprocess import Preprocessor
from edgefleet_targets.preprocess.frames import crop_frame, frame_from_buffer

WIDTH, HEIGHT, PADDING = 50, 36, 14
SHAPES = {
    "rgb": (36, 50, 3),
    "bgra": (36, 50, 4),
    "gray": (36, 50),
    "yuyv": (36, 50, 2),
    "nv12": (54, 50),
    "i420": (54, 50),
}


def _padded(rows, padding):
    return np.pad(rows, ((0, 0), (0, padding)), constant_values=201).tobytes()


@pytest.mark.parametrize("pixel_format", SHAPES)
def test_padded_rows_give_the_same_tensor_as_dense_ones(pixel_format):
    dense = np.random.default_rng(0).integers(0, 256, SHAPES[pixel_format], np.uint8)
    rows = dense.reshape(len(dense), -1)
    data = _padded(rows, PADDING)
    if pixel_format == "i420":
        data = _padded(rows[:HEIGHT], PADDING) + _padded(
            rows[HEIGHT:].reshape(-1, WIDTH // 2), PADDING // 2
        )
    frame = frame_from_buffer(data, pixel_format, WIDTH, HEIGHT, rows.shape[1] + PADDING)
    prepare = Preprocessor(size=(20, 20))
    np.testing.assert_array_equal(prepare(frame), prepare(dense, pixel_format.removesuffix("a")))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("rgb", 2, 2), "has 12 bytes, not 24"),
        (("rgb", 4, 2, 6), "whole row"),
        (("rgb", -4, -2), "needs a width"),
        (("nv12", 3, 4), "even"),
        (("rgb", 10**6, 10**6), "megapixels"),
        (("jpeg", 4, 2), "Unknown pixel format"),
    ],
)
def test_a_frame_that_does_not_match_its_description(arguments, cause):
    with pytest.raises(InputError, match=cause):
        frame_from_buffer(bytes(24), *arguments)


@pytest.mark.parametrize(
    "options",
    [{}, {"layout": "nhwc", "dtype": "uint8", "range": (0, 255)}, {"mean": 0.5, "std": 0.2}],
)
def test_looks_are_in_pixel_levels_and_leave_out_the_padding(options):
    stripes = np.tile(np.uint8([40, 80]), (32, 32))
    prepare = Preprocessor(size=(64, 64), resize="letterbox", **options)
    assert prepare.looks(*prepare.with_geometry(stripes)) == pytest.approx((60, 20, 40), 0.01)


@pytest.mark.parametrize("pixel_format", ["rgb", "gray", "nv12", "i420", "yuyv"])
@pytest.mark.parametrize(
    ("box", "inside"),
    [
        ((4, 2, 12, 8), (4, 2, 12, 8)),
        ((4.5, 2.2, 11.3, 7.9), (4, 2, 12, 8)),
        ((-9, 6, 99, 99), (0, 6, 16, 12)),
    ],
)
def test_a_crop_holds_the_pixels_under_its_box(pixel_format, box, inside):
    def rgb(frame):
        size = frame.height, frame.width
        return Preprocessor(size=size, range=(0, 255), layout="nhwc")(frame)[0]

    size = 16 * 12 * {"rgb": 6, "gray": 2, "yuyv": 4}.get(pixel_format, 3) // 2
    whole = frame_from_buffer(np.random.default_rng(0).bytes(size), pixel_format, 16, 12)
    left, top, right, bottom = inside
    within = np.s_[1:-1, 1:-1]  # Colour at an edge is blended with what lies beyond it.
    assert np.array_equal(
        rgb(crop_frame(whole, box))[within], rgb(whole)[top:bottom, left:right][within]
    )
    assert rgb(crop_frame(whole, (16, 12, 16, 12))).size > 0
