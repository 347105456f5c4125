"""Picture files to upright 8-bit pixels."""

import io
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_targets.preprocess.frames import MAX_PIXELS, Frame, check_size, split_frame

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
MAX_FILE_BYTES = 64 * 2**20
_JPEG_SCALES = (8, 4, 2)
_JPEG_SPACES = {"RGB": "rgb", "L": "gray"}
# For each EXIF orientation: whether to swap the axes, then the steps down and across.
_TURNS = {
    2: (0, 1, -1),
    3: (0, -1, -1),
    4: (0, -1, 1),
    5: (1, 1, 1),
    6: (1, 1, -1),
    7: (1, -1, -1),
    8: (1, -1, 1),
}

File = bytes | bytearray | memoryview
ExcessScale = Callable[[int, int], float]  # How many times too large a height and width are.


def decode_picture(data: File) -> NDArray[np.uint8]:
    """RGB of shape (height, width, 3), or grey of shape (height, width). Alpha is dropped."""
    samples = decode_frame(data).planes[0].samples
    return samples if samples.shape[2] == 3 else samples[:, :, 0]


def decode_frame(data: File, excess_scale: ExcessScale | None = None) -> Frame:
    """Decodes a file. With `excess_scale`, a JPEG is decoded no larger than it is needed."""
    if len(data) > MAX_FILE_BYTES:
        raise TooLargeError(f"The picture's file is past the limit of {MAX_FILE_BYTES >> 20} MiB.")
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            check_size(image.height, image.width)
            if image.format in ("JPEG", "MPO") and image.mode in _JPEG_SPACES:
                with suppress(ValueError):  # It refuses any blemish, and Pillow only real damage.
                    return _decode_jpeg(data, image, excess_scale)
            ImageOps.exif_transpose(image, in_place=True)
            return split_frame(_pixels(image), "rgb")
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise TooLargeError(f"The picture is past {MAX_PIXELS // 10**6} megapixels.") from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"This is not a picture that can be read. Use one of {', '.join(FORMATS)}."
        ) from error
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        raise InputError(f"The picture is damaged or cut short: {error}") from error


def _decode_jpeg(data: File, header: Image.Image, excess_scale: ExcessScale | None) -> Frame:
    """Decodes straight into an array, which saves the two copies that Pillow would make."""
    swap, down, across = _TURNS.get(header.getexif().get(ExifTags.Base.Orientation, 1), (0, 1, 1))
    height, width = header.size if swap else header.size[::-1]
    excess = excess_scale(height, width) if excess_scale else 1
    scale = next((it for it in _JPEG_SCALES if it <= excess), 1)
    least = [-(-side // scale) for side in (header.height, header.width)]
    pixels = simplejpeg.decode_jpeg(
        data, _JPEG_SPACES[header.mode], min_height=least[0], min_width=least[1], min_factor=1
    )
    if list(pixels.shape[:2]) != least:
        raise ValueError("The decoder chose another scale.")
    frame = split_frame((pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across], "rgb")
    return Frame(
        height, width, frame.space, (frame.planes[0]._replace(subsampling=(scale, scale)),)
    )


def _pixels(image: Image.Image) -> NDArray[np.uint8]:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip instead of scaling.
        return np.asarray(np.rint(np.asarray(image).clip(0, 65535) / 257), np.uint8)
    if image.mode == "F":
        raise InputError("The picture holds floating-point values. Save it with 8 or 16 bits.")
    if image.mode == "P":
        image = image.convert("RGBA")  # Straight to RGB, a palette with transparency warns.
    return np.asarray(image if image.mode in ("RGB", "L") else image.convert("RGB"))
