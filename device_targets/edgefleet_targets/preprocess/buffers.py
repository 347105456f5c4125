"""A frame as a camera's driver gives it: one buffer, with rows that may be padded."""

import numpy as np

from edgefleet_common.errors import InputError
from edgefleet_targets.preprocess.frames import Frame, Pixels, Plane, check_size, split_frame

# Bytes for each pixel of the first plane.
DEPTHS = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4, "gray": 1, "yuyv": 2, "nv12": 1, "i420": 1}


def frame_from_buffer(
    data: bytes | bytearray | memoryview,
    pixel_format: str,
    width: int,
    height: int,
    stride: int | None = None,
) -> Frame:
    """`stride` is the bytes from one row to the next. As in V4L2, I420's chroma rows have half."""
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
