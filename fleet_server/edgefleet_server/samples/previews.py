"""What can be shown of an input. Its bytes come from a device, so they may be anything."""

import io
from dataclasses import dataclass

from PIL import Image

from edgefleet_common.errors import InputError
from edgefleet_targets.likeness import fingerprint
from edgefleet_targets.preprocess import Frame
from edgefleet_targets.preprocess.files import decode_frame
from edgefleet_targets.preprocess.preprocessor import resized_rgb

PICTURES = "pictures"
THUMBNAIL_SIDE, LARGE_SIDE = 320, 1600
EXCERPT_CHARACTERS = 400
TEXT_SUFFIXES = (".txt", ".csv", ".json")


@dataclass(frozen=True)
class Preview:
    thumbnail: bytes | None = None
    fingerprint: bytes | None = None
    width: int | None = None
    height: int | None = None
    excerpt: str = ""
    is_damaged: bool = False


def preview_of(data: bytes, input_kind: str, suffix: str) -> Preview:
    if input_kind != PICTURES:
        start = data[: 4 * EXCERPT_CHARACTERS] if suffix in TEXT_SUFFIXES else b""
        return Preview(excerpt=start.decode(errors="replace")[:EXCERPT_CHARACTERS])
    try:
        frame = _decoded(data, THUMBNAIL_SIDE)
    except InputError as error:
        return Preview(excerpt=str(error)[:EXCERPT_CHARACTERS], is_damaged=True)
    return Preview(_jpeg(frame, THUMBNAIL_SIDE), fingerprint(frame), frame.width, frame.height)


def large_picture(data: bytes) -> bytes:
    """Makes an upright JPEG that any browser shows, with none of the device's own bytes in it."""
    return _jpeg(_decoded(data, LARGE_SIDE), LARGE_SIDE)


def _decoded(data: bytes, side: int) -> Frame:
    return decode_frame(data, lambda height, width: max(height, width) / side)


def _jpeg(frame: Frame, side: int) -> bytes:
    scale = min(1, side / max(frame.height, frame.width))
    height, width = (max(1, round(it * scale)) for it in (frame.height, frame.width))
    Image.fromarray(resized_rgb(frame, height, width)).save(out := io.BytesIO(), "JPEG", quality=80)
    return out.getvalue()
