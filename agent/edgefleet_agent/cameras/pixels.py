"""A decoded frame's pixels: upright, as the decoder left them where that is possible, or scaled."""

from typing import Any

import numpy as np

from edgefleet_agent.serving.wire import RawFrame
from edgefleet_targets.preprocess import Frame
from edgefleet_targets.preprocess.frames import DEPTHS, Pixels, frame_from_buffer
from edgefleet_targets.preprocess.preprocessor import resized_rgb
from edgefleet_targets.preprocess.video import is_upright, upright_rgb

_BT709, _FULL_RANGE = 1, 2  # FFmpeg's AVCOL_SPC_BT709 and AVCOL_RANGE_JPEG.
_AS_THEY_ARE = {"yuv420p": "i420", "yuvj420p": "i420", "nv12": "nv12", "yuyv422": "yuyv"}


def planes_of(decoded: Any) -> tuple[RawFrame, list[Pixels]]:
    """Describes a frame of PyAV's. Its planes, one after another, are the raw frame's bytes."""
    name = _AS_THEY_ARE.get(decoded.format.name)
    if name is None or (decoded.width | decoded.height) % 2 or not is_upright(decoded):
        pixels = upright_rgb(decoded)
        return RawFrame("rgb", pixels.shape[1], pixels.shape[0]), [pixels]
    is_full = decoded.color_range == _FULL_RANGE or decoded.format.name == "yuvj420p"
    yuv = ("bt709" if decoded.colorspace == _BT709 else "bt601") + "-full" * is_full
    row = decoded.width * DEPTHS[name]
    planes = [
        np.ndarray(
            (it.height, row // 2 if number and name == "i420" else row),
            np.uint8,
            it,
            strides=(it.line_size, 1),
        )
        for number, it in enumerate(decoded.planes)
    ]
    return RawFrame(name, decoded.width, decoded.height, yuv=yuv), planes


def pack(raw: RawFrame, planes: list[Pixels], into: memoryview) -> Frame:
    """Copies the planes into a buffer of their size, and describes it."""
    start = 0
    for plane in planes:
        np.ndarray(plane.shape, np.uint8, into, start)[:] = plane
        start += plane.size
    return frame_from_buffer(into, raw.format, raw.width, raw.height)._replace(yuv=raw.yuv)


def as_frame(decoded: Any) -> Frame:
    raw, planes = planes_of(decoded)
    return pack(raw, planes, memoryview(bytearray(sum(it.size for it in planes))))


def as_rgb(frame: Frame, longest_side: int) -> Pixels:
    """Rows of RGB pixels, made smaller if they must be."""
    scale = min(1, longest_side / max(frame.height, frame.width))
    size = max(1, round(frame.height * scale)), max(1, round(frame.width * scale))
    return resized_rgb(frame, *size)
