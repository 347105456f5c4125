"""On photos, the pass gives what Pillow and OpenCV give."""

import cv2
import numpy as np
import pytest
import skimage.data
from PIL import Image

from edgefleet_targets.preprocess import Preprocessor

SIZES = [(224, 224), (96, 160), (640, 640)]


@pytest.fixture(scope="module", params=["bundled", "coco", "large"])
def photos(request):
    if request.param == "bundled":
        return [skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea()]
    data = request.getfixturevalue("test_data")
    files = {
        "coco": sorted((data / "coco/images").iterdir())[::8],
        "large": [data / "images/exif/Portrait_1.jpg", *(data / "images/zune").glob("medium*")],
    }
    return [np.asarray(Image.open(file).convert("RGB")) for file in files[request.param]]


def ours(frame, pixel_format="rgb", yuv="bt601", **keys):
    return Preprocessor(range=(0, 255), layout="nhwc", **keys)(frame, pixel_format, yuv)[0]


def resized(photo, height, width, name):
    if name == "linear":
        return cv2.resize(photo, (width, height), interpolation=cv2.INTER_LINEAR)
    return np.asarray(
        Image.fromarray(photo).resize((width, height), Image.Resampling[name.upper()])
    )


def assert_matches(got, expected):
    error = np.abs(np.rint(got) - expected)
    assert error.mean() < 0.5
    assert (error <= 2).mean() >= 0.999


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "linear"])
class TestResizing:
    @pytest.mark.parametrize("size", SIZES)
    def test_stretch(self, photos, name, size):
        for photo in photos:
            assert_matches(ours(photo, size=size, filter=name), resized(photo, *size, name))

    @pytest.mark.parametrize("fraction", [0.875, 0.95, 1.0])
    def test_crop_as_torchvision(self, photos, name, fraction):
        for photo in photos:
            short = int(224 / fraction)
            h, w = (int(short * side / min(photo.shape[:2])) for side in photo.shape[:2])
            top, left = round((h - 224) / 2), round((w - 224) / 2)
            got = ours(photo, size=(224, 224), resize="crop", crop_fraction=fraction, filter=name)
            assert_matches(got, resized(photo, h, w, name)[top : top + 224, left : left + 224])

    def test_letterbox(self, photos, name):
        for photo in photos:
            h, w = (round(side * 416 / max(photo.shape[:2])) for side in photo.shape[:2])
            top, left = (416 - h) // 2, (416 - w) // 2
            expected = np.full((416, 416, 3), 114)
            expected[top : top + h, left : left + w] = resized(photo, h, w, name)
            assert_matches(ours(photo, size=(416, 416), resize="letterbox", filter=name), expected)


@pytest.mark.parametrize("pixel_format", ["i420", "nv12", "yuyv"])
def test_yuv_frames_match_opencvs_conversion(pixel_format):
    photo = skimage.data.astronaut()
    frame = cv2.cvtColor(photo, cv2.COLOR_RGB2YUV_I420)
    if pixel_format == "nv12":
        frame[512:] = frame[512:].reshape(2, -1).T.reshape(256, 512).copy()
    if pixel_format == "yuyv":
        frame = cv2.cvtColor(photo, cv2.COLOR_RGB2YUV_YUYV)
    converted = cv2.cvtColor(frame, getattr(cv2, f"COLOR_YUV2RGB_{pixel_format.upper()}"))
    error = np.abs(
        ours(frame, pixel_format, size=(96, 96)) - resized(converted, 96, 96, "bilinear")
    )
    assert error.mean() < 0.6
    assert np.quantile(error, 0.99) < 2.5


@pytest.mark.parametrize(
    ("standard", "red"),
    [
        ("bt601", (81, 90, 240)),
        ("bt709", (63, 102, 240)),
        ("bt601-full", (76, 85, 255)),
        ("bt709-full", (54, 99, 255)),
    ],
)
def test_each_yuv_standard_reads_its_own_red(standard, red):
    y, u, v = red
    got = ours(np.uint8([[[y, u], [y, v]]]), "yuyv", standard, size=(1, 1))
    np.testing.assert_allclose(got[0, 0], (255, 0, 0), atol=1.01)
