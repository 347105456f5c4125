import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgefleet_common.errors import InputError
from edgefleet_targets.preprocess import Preprocessor, available_kernels
from edgefleet_targets.tensors import Quantisation

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def levels(picture, pixel_format="rgb", **keys):
    return Preprocessor(range=(0, 255), dtype="uint8", layout="nhwc", **keys)(
        picture, pixel_format
    )[0]


sides = st.integers(1, 100)
settings = st.fixed_dictionaries(
    {
        "size": st.tuples(sides, sides),
        "resize": st.sampled_from(["stretch", "crop", "letterbox"]),
        "crop_fraction": st.sampled_from([1.0, 0.875, 0.3]),
        "filter": st.sampled_from(["bilinear", "bicubic", "linear"]),
    }
)


@given(settings, sides, sides, st.sampled_from(["rgb", "bgr", "gray", "nv12", "i420", "yuyv"]))
def test_every_kernel_gives_the_same_bytes(keys, h, w, pixel_format):
    shapes = {"gray": (h, w), "nv12": (3 * h, 2 * w), "i420": (3 * h, 2 * w), "yuyv": (h, 2 * w, 2)}
    frame = noise(*shapes.get(pixel_format, (h, w, 3)))
    results = [levels(frame, pixel_format, kernel=kernel, **keys) for kernel in available_kernels()]
    for result in results:
        np.testing.assert_array_equal(result, results[-1])


@given(settings, sides, sides, st.integers(0, 255))
def test_a_flat_picture_stays_flat(keys, h, w, level):
    assert (levels(np.full((h, w, 3), level, np.uint8), pad=level, **keys) == level).all()


@pytest.mark.parametrize("kernel", available_kernels())
@pytest.mark.parametrize("width", [1, 10, 11, 15, 16, 17, 31, 32, 33, 65])
def test_normalisation_matches_numpy_around_the_vector_width(kernel, width):
    frame = noise(35, width, 3)
    got = Preprocessor(size=(35, width), mean=MEAN, std=STD, kernel=kernel)(frame)
    assert got.dtype == np.float32
    np.testing.assert_allclose(
        got, ((frame / 255 - MEAN) / STD).transpose(2, 0, 1)[None], atol=1e-6
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_an_integer_model_gets_quantised_values(dtype):
    frame, grid = noise(8, 8, 3), Quantisation(0.0071, 3)
    got = Preprocessor(size=(8, 8), range=(-1, 1), dtype=dtype, quantisation=grid, layout="nhwc")
    exact = np.rint((frame / 127.5 - 1) / grid.scale + grid.zero_point)
    np.testing.assert_array_equal(
        got(frame)[0], exact.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    )


def test_channel_order_follows_both_the_frame_and_the_model():
    frame = noise(9, 9, 4)
    rgb, bgr = frame[..., :3], frame[..., 2::-1]
    np.testing.assert_array_equal(levels(frame, size=(9, 9)), rgb)
    np.testing.assert_array_equal(levels(frame, size=(9, 9), color="bgr"), bgr)
    np.testing.assert_array_equal(levels(bgr, "bgr", size=(9, 9)), rgb)
    grey = levels(bgr, "bgr", size=(9, 9), color="gray")[..., 0]
    np.testing.assert_allclose(grey, rgb @ [0.299, 0.587, 0.114], atol=0.55)
    np.testing.assert_array_equal(levels(grey, size=(9, 9)), np.dstack([grey] * 3))


@pytest.mark.parametrize(
    "view",
    [np.s_[10:50, 7:61], np.s_[::-1], np.s_[::2, ::3], np.s_[:, :1], np.s_[:1], np.s_[..., 1]],
)
def test_a_view_gives_what_its_copy_gives(view):
    frame = noise(64, 64, 3)[view]
    np.testing.assert_array_equal(levels(frame, size=(20, 20)), levels(frame.copy(), size=(20, 20)))


@pytest.mark.parametrize(("anchor", "top"), [("center", 16), ("top-left", 0)])
def test_letterbox_pads_and_maps_back(anchor, top):
    prepare = Preprocessor(size=(64, 64), resize="letterbox", anchor=anchor, range=(0, 255))
    tensor, geometry = prepare.with_geometry(np.full((100, 200, 3), 9, np.uint8))
    expected = np.full((1, 3, 64, 64), 114.0)
    expected[:, :, top : top + 32] = 9
    np.testing.assert_allclose(tensor, expected, atol=1e-5)
    assert geometry.y.to_source(np.array([top - 5, top + 16, 99])).tolist() == [0, 50, 100]


def test_a_sliver_is_cropped_without_resizing_all_of_it():
    assert (levels(np.full((1, 60_000, 3), 7, np.uint8), size=(224, 224), resize="crop") == 7).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"size": (0, 4)}, "size"),
        ({"size": (4, 4), "resise": "crop"}, "resise"),
        ({"size": (4, 4), "std": 0}, "above zero"),
        ({"size": (4, 4), "mean": (1, 2)}, "2 values"),
        ({"size": (4, 4), "mean": float("nan")}, "finite"),
        ({"size": (4, 4), "dtype": "complex64"}, "dtype"),
    ],
)
def test_wrong_settings_are_named(keys, message):
    with pytest.raises(InputError, match=message):
        Preprocessor(**keys)


@pytest.mark.parametrize(
    ("frame", "pixel_format", "message"),
    [
        (np.zeros((4, 4, 3)), "rgb", "uint8"),
        (noise(3, 8, 8), "rgb", "shape"),
        (noise(0, 8, 3), "rgb", "shape"),
        (noise(8, 8), "nv12", "shape"),
        (noise(8, 7, 2), "yuyv", "even width"),
        (noise(8, 8, 3), "hsv", "Unknown pixel format"),
        (b"\0" * 96, "nv12", "as an array"),
        (np.broadcast_to(np.uint8(0), (1, 70_000)), "gray", "limit"),
    ],
)
def test_a_wrong_frame_is_named(frame, pixel_format, message):
    with pytest.raises(InputError, match=message):
        levels(frame, pixel_format, size=(4, 4))
