"""What can be shown of an input. Its bytes come from a device, so they may be anything."""

import codecs
import io
import math
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from textwrap import shorten
from typing import IO, Any

import msgspec
import numpy as np
from numpy.lib import format as npy
from PIL import Image

from edgefleet_common.errors import InputError
from edgefleet_targets.likeness import fingerprint
from edgefleet_targets.preprocess import Frame
from edgefleet_targets.preprocess.files import decode_frame
from edgefleet_targets.preprocess.preprocessor import resized_rgb

PICTURES, ROWS = "pictures", "rows"
THUMBNAIL_SIDE, LARGE_SIDE = 320, 1600
EXCERPT_CHARACTERS = 400
SHOWN_VALUES, SHOWN_ARRAYS = 256, 8
SOUND_TYPES = {
    ".wav": "audio/wav",
    ".flac": "audio/flac",
    ".ogg": "audio/ogg",
    ".m4a": "audio/mp4",
    ".mp3": "audio/mpeg",
    ".webm": "audio/webm",
}


class _Request(msgspec.Struct):
    text: str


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
        return Preview(excerpt=as_text(data, input_kind, suffix, EXCERPT_CHARACTERS))
    try:
        frame = _decoded(data, THUMBNAIL_SIDE)
    except InputError as error:
        return Preview(excerpt=str(error)[:EXCERPT_CHARACTERS], is_damaged=True)
    return Preview(_jpeg(frame, THUMBNAIL_SIDE), fingerprint(frame), frame.width, frame.height)


def as_text(data: bytes, input_kind: str, suffix: str, most: int) -> str:
    """The start of a text, a row or arrays. It is empty for anything else."""
    if suffix in (".npy", ".npz"):
        with suppress(Exception):  # NumPy and zipfile raise many types for a damaged file.
            return _arrays(data)[:most]
    if suffix not in (".json", ".txt", ".csv"):
        return ""
    with suppress(msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        if input_kind == ROWS:
            return _columns(data, most)
        return msgspec.json.decode(data, type=_Request).text[:most]
    return data[: 4 * most].decode(errors="replace")[:most]


def large_picture(data: bytes) -> bytes:
    """Makes an upright JPEG that any browser shows, with none of the device's own bytes in it."""
    return _jpeg(_decoded(data, LARGE_SIDE), LARGE_SIDE)


def _columns(data: bytes, most: int) -> str:
    """A line for each column, with as many of its readings as leave room for the others."""
    kind = dict[str, Any] | list[dict[str, Any]]
    given = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=kind)
    if isinstance(given, list):
        names = [*given[0]][:SHOWN_VALUES] if given else []
        given = {name: [row.get(name) for row in given[:SHOWN_VALUES]] for name in names}
    room, lines = max(most // max(2 * len(given), 1), 30), []
    for name, cells in islice(given.items(), SHOWN_VALUES):
        listed = cells[:SHOWN_VALUES] if isinstance(cells, list) else [cells]
        text = " ".join(f"{it:.7g}" if isinstance(it, float) else str(it) for it in listed)
        lines.append(f"{name}: {shorten(text, room, placeholder=' …')}")
    return "\n".join(lines)[:most]


def _arrays(data: bytes) -> str:
    if not data.startswith(b"PK"):
        return _array(io.BytesIO(data))
    lines = []
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for it in archive.infolist()[:SHOWN_ARRAYS]:
            if it.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # Read by the piece.
                with archive.open(it) as member:
                    lines.append(f"{it.filename.removesuffix('.npy')} {_array(member)}")
    return "\n".join(lines)


def _array(file: IO[bytes]) -> str:
    """Reads only the header and the first values, whatever size the header claims."""
    if npy.read_magic(start := io.BytesIO(file.read(2**14))) == (1, 0):
        shape, _, dtype = npy.read_array_header_1_0(start)
    else:
        shape, _, dtype = npy.read_array_header_2_0(start)
    if dtype.kind not in "biuf":
        return str(list(shape))
    values = np.frombuffer(start.read(SHOWN_VALUES * dtype.itemsize), dtype)
    more = " …" * (len(values) < math.prod(shape))
    return f"{list(shape)}: {' '.join(f'{it:g}' for it in values)}{more}"


def _decoded(data: bytes, side: int) -> Frame:
    return decode_frame(data, lambda height, width: max(height, width) / side)


def _jpeg(frame: Frame, side: int) -> bytes:
    scale = min(1, side / max(frame.height, frame.width))
    height, width = (max(1, round(it * scale)) for it in (frame.height, frame.width))
    Image.fromarray(resized_rgb(frame, height, width)).save(out := io.BytesIO(), "JPEG", quality=80)
    return out.getvalue()
