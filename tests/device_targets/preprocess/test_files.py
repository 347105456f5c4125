import io
import struct
import zlib

import numpy as np
import pytest
import skimage.data
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_targets.preprocess import Preprocessor
from edgefleet_targets.preprocess.files import decode_picture

PHOTO = skimage.data.astronaut()[:64, 200:296]


def saved(array, kind, **options):
    file = io.BytesIO()
    Image.fromarray(array).save(file, kind, **options)
    return file.getvalue()


def test_a_turned_photo_comes_out_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(decode_picture(saved(np.rot90(PHOTO), "PNG", exif=exif)), PHOTO)


def test_sixteen_bit_grey_is_scaled():
    grey = np.uint16([[0, 257 * 100, 65535]])
    assert decode_picture(saved(grey, "PNG")).tolist() == [[0, 100, 255]]


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.slow
def test_every_awkward_file_matches_pillow(test_data):
    files = [p for p in (test_data / "images").rglob("*") if p.suffix in (".jpg", ".png", ".webp")]
    assert len(files) > 100
    for file in files:
        if file.name == "testorig12.jpg":  # 12 bits a sample, which Pillow cannot read.
            with pytest.raises(InputError):
                decode_picture(file.read_bytes())
            continue
        image = ImageOps.exif_transpose(Image.open(file))
        deep = image.mode.startswith("I")
        expected = np.rint(np.asarray(image) / 257) if deep else np.asarray(image.convert("RGB"))
        got = decode_picture(file.read_bytes())
        assert (np.atleast_3d(got) == np.atleast_3d(expected)).all(), file


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP"])
def test_a_truncated_file_is_refused(kind):
    whole = saved(PHOTO, kind)
    with pytest.raises(InputError):
        decode_picture(whole[: len(whole) // 2])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_500, 100_000])
def test_a_huge_picture_is_refused_from_its_header(side):
    small = saved(PHOTO, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    with pytest.raises(TooLargeError, match="megapixels"):
        decode_picture(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:])


@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF"]), st.integers(0, 700), st.binary(max_size=4))
def test_damage_gives_pixels_or_an_input_error(kind, at, junk):
    data = bytearray(saved(PHOTO, kind))
    data[at : at + len(junk)] = junk
    try:
        pixels = decode_picture(data)
    except InputError:
        return
    assert pixels.dtype == np.uint8
    assert pixels.ndim in (2, 3)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("resize", ["crop", "letterbox"])
def test_a_scaled_jpeg_keeps_its_geometry_and_nearly_its_pixels(orientation, resize):
    (exif := Image.Exif())[0x0112] = orientation
    large = np.asarray(Image.fromarray(skimage.data.coffee()).resize((1001, 667)))
    data = saved(large, "JPEG", exif=exif, quality=95)
    (whole, geometry), (scaled, same) = (
        Preprocessor(size=(96, 128), resize=resize, scaled_jpeg=it).with_geometry(data)
        for it in (False, True)
    )
    assert same == geometry
    assert (
        0 < np.abs(whole - scaled).mean() * 255 < 6
    )  # A mirrored one may shift by part of a pixel.
