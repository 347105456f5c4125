"""Raw frames as planes of samples for the C pass. Nothing is copied.

A frame comes as an array laid out as OpenCV does, or as a camera driver's buffer with padded rows.
"""

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgefleet_common.errors import InputError, TooLargeError

Space = Literal["rgb", "gray", "yuv"]
Pixels = NDArray[np.uint8]

MAX_PIXELS = 80_000_000
MAX_PICTURE_SIDE = 65_535

SHAPES = {
    "rgb": "(height, width, 3), or 4 channels with alpha, or (height, width) for grey",
    "bgr": "(height, width, 3), or 4 channels with alpha, or (height, width) for grey",
    "gray": "(height, width)",
    "nv12": "(height * 3 / 2, width), with an even height and width",
    "i420": "(height * 3 / 2, width), with an even height and width",
    "yuyv": "(height, width, 2), with an even width",
}

# Bytes for each pixel of the first plane.
DEPTHS = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4, "gray": 1, "yuyv": 2, "nv12": 1, "i420": 1}


class Plane(NamedTuple):
    samples: Pixels  # Rows, columns, bytes of a sample. Only rows may have gaps between them.
    picks: bytes  # The bytes of a sample that are channels, in the colour space's order.
    subsampling: tuple[int, int] = (1, 1)


class Frame(NamedTuple):
    height: int
    width: int
    space: Space
    planes: tuple[Plane, ...]
    yuv: str = "bt601"  # The standard of its colours, if its space is YUV.


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS or max(height, width) > MAX_PICTURE_SIDE:
        raise TooLargeError(
            f"The picture is {width}x{height}. The limit is {MAX_PIXELS // 10**6} megapixels, "
            f"and {MAX_PICTURE_SIDE} pixels a side."
        )


def split_frame(array: Pixels, pixel_format: str) -> Frame:
    if pixel_format not in SHAPES:
        raise InputError(f"Unknown pixel format {pixel_format!r}. Choose from {', '.join(SHAPES)}.")
    if array.dtype != np.uint8:
        raise InputError(f"A frame must be an array of uint8, not of {array.dtype}.")
    frame = None
    if array.ndim in (2, 3) and array.size:
        frame = _split(
            _with_dense_rows(array if array.ndim == 3 else array[:, :, None]), pixel_format
        )
    if frame is None:
        raise InputError(
            f"A {pixel_format} frame has the shape {SHAPES[pixel_format]}, not {array.shape}."
        )
    check_size(frame.height, frame.width)
    return frame


def crop_frame(frame: Frame, box: tuple[float, float, float, float]) -> Frame:
    """The part under a box of x1, y1, x2, y2, widened to whole samples. It is never empty."""
    (top, bottom), (left, right) = _spans(frame, box)

    def cut(plane: Plane) -> Plane:
        y, x = plane.subsampling
        rows, columns = slice(top // y, -(-bottom // y)), slice(left // x, -(-right // x))
        return plane._replace(samples=plane.samples[rows, columns])

    planes = tuple(map(cut, frame.planes))
    return frame._replace(height=bottom - top, width=right - left, planes=planes)


def crop_corner(frame: Frame, box: tuple[float, float, float, float]) -> tuple[int, int]:
    """The x and y at which `crop_frame` begins."""
    (top, _), (left, _) = _spans(frame, box)
    return left, top


def _spans(frame: Frame, box: tuple[float, float, float, float]) -> list[tuple[int, int]]:
    down, across = (max(it.subsampling[axis] for it in frame.planes) for axis in (0, 1))
    return [_span(box[1], box[3], frame.height, down), _span(box[0], box[2], frame.width, across)]


def _span(start: float, end: float, size: int, step: int) -> tuple[int, int]:
    first = min(max(int(start), 0), size - 1) // step * step
    return first, min(max(math.ceil(end / step) * step, first + step), size)


def _with_dense_rows(array: Pixels) -> Pixels:
    return (
        array
        if array.flags.c_contiguous or array[0].flags.c_contiguous
        else np.ascontiguousarray(array)
    )


def _split(array: Pixels, pixel_format: str) -> Frame | None:
    rows, width, depth = array.shape
    match pixel_format, depth:
        case "rgb" | "bgr" | "gray", 1:
            return Frame(rows, width, "gray", (Plane(array, b"\0"),))
        case "rgb" | "bgr", 3 | 4:
            order = b"\0\1\2" if pixel_format == "rgb" else b"\2\1\0"
            return Frame(rows, width, "rgb", (Plane(array, order),))
        case "yuyv", 2 if width % 2 == 0:
            chroma = Plane(array.reshape(rows, width // 2, 4), b"\1\3", (1, 2))
            return Frame(rows, width, "yuv", (Plane(array, b"\0"), chroma))
        case "nv12" | "i420", 1 if width % 2 == 0 and rows % 3 == 0:
            return _split_420(array, interleaved=pixel_format == "nv12")
    return None


def _split_420(array: Pixels, *, interleaved: bool) -> Frame:
    height, width = array.shape[0] * 2 // 3, array.shape[1]
    below = array[height:]
    if interleaved:
        chroma = [Plane(below.reshape(height // 2, width // 2, 2), b"\0\1", (2, 2))]
    else:
        chroma = [Plane(p, b"\0", (2, 2)) for p in below.reshape(2, height // 2, width // 2, 1)]
    return Frame(height, width, "yuv", (Plane(array[:height], b"\0"), *chroma))


def frame_from_buffer(
    data: bytes | bytearray | memoryview,
    pixel_format: str,
    width: int,
    height: int,
    stride: int | None = None,
) -> Frame:
    """Describes a driver's buffer as a frame.

    `stride` is the bytes from one row to the next. As in V4L2, I420's chroma rows have half.
    """
    if pixel_format not in DEPTHS:
        raise InputError(f"Unknown pixel format {pixel_format!r}. Choose from {', '.join(DEPTHS)}.")
    depth, planar = DEPTHS[pixel_format], pixel_format in ("nv12", "i420")
    stride = width * depth if stride is None else stride
    if min(width, height) < 1 or stride < width * depth:
        raise InputError("A frame needs a width, a height, and a stride that holds a whole row.")
    check_size(height, width)
    if planar and (width | height | stride) % 2:
        raise InputError(f"The width, height and stride of {pixel_format} must be even.")
    rows = height * 3 // 2 if planar else height
    if len(data) != rows * stride:
        raise InputError(
            f"A {width}x{height} {pixel_format} frame with a stride of {stride} has "
            f"{rows * stride} bytes, not {len(data)}."
        )
    pixels = np.frombuffer(data, np.uint8).reshape(rows, stride)
    if pixel_format == "i420":
        return _split_i420(pixels, width, height)
    visible = pixels[:, : width * depth].reshape(rows, width, depth)
    return split_frame(visible, pixel_format.removesuffix("a"))


def _split_i420(pixels: Pixels, width: int, height: int) -> Frame:
    chroma = pixels[height:].reshape(2, height // 2, -1, 1)[:, :, : width // 2]
    luma = Plane(pixels[:height, :width, None], b"\0")
    return Frame(height, width, "yuv", (luma, *(Plane(it, b"\0", (2, 2)) for it in chroma)))
