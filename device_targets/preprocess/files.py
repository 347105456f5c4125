"""Picture files to upright 8-bit pixels."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from device_targets.errors import InputError, TooLargeError

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
MAX_FILE_BYTES = 64 * 2**20
MAX_PIXELS = 80_000_000
MAX_PICTURE_SIDE = 65_535


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS or max(height, width) > MAX_PICTURE_SIDE:
        raise TooLargeError(
            f"The picture is {width}x{height}. The limit is {MAX_PIXELS // 10**6} megapixels, "
            f"and {MAX_PICTURE_SIDE} pixels a side."
        )


def decode_picture(data: bytes | bytearray | memoryview) -> NDArray[np.uint8]:
    """RGB of shape (height, width, 3), or grey of shape (height, width). Alpha is dropped."""
    if len(data) > MAX_FILE_BYTES:
        raise TooLargeError(f"The picture's file is past the limit of {MAX_FILE_BYTES >> 20} MiB.")
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            check_size(image.height, image.width)
            ImageOps.exif_transpose(image, in_place=True)
            return _pixels(image)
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


def _pixels(image: Image.Image) -> NDArray[np.uint8]:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip instead of scaling.
        return np.asarray(np.rint(np.asarray(image).clip(0, 65535) / 257), np.uint8)
    if image.mode == "F":
        raise InputError("The picture holds floating-point values. Save it with 8 or 16 bits.")
    if image.mode == "P":
        image = image.convert("RGBA")  # Straight to RGB, a palette with transparency warns.
    return np.asarray(image if image.mode in ("RGB", "L") else image.convert("RGB"))
