"""Applies a delta one part at a time. The caller checks the result against the signed hash."""

from typing import BinaryIO

import msgspec
import zstandard

from edgefleet_ota.delta.codecs import CODECS
from edgefleet_ota.delta.layout import (
    LENGTH_BYTES,
    MAGIC,
    MAX_BASE_BYTES,
    MAX_HEADER_BYTES,
    MAX_PART_BYTES,
    Part,
    gather,
    total,
)
from edgefleet_ota.errors import TamperedError


def apply_delta(delta: BinaryIO, old: BinaryIO | None, out: BinaryIO, size: int) -> None:
    """Writes exactly `size` bytes, and never more, whatever the delta says."""
    try:
        _require(delta.read(len(MAGIC)) == MAGIC, "it is of an unknown format")
        remaining = size
        while length := int.from_bytes(delta.read(LENGTH_BYTES), "big"):
            _require(length <= MAX_HEADER_BYTES, "a header is too long")
            part = msgspec.json.decode(delta.read(length), type=Part)
            remaining -= total(part.new)
            _require(remaining >= 0, "it makes more than the file")
            _require(all(at + n <= size for at, n in part.new), "it writes outside the file")
            _apply_part(part, delta.read(part.payload_bytes), old, out)
        _require(remaining == 0, "it is cut short")
    except (ValueError, RecursionError, msgspec.MsgspecError, zstandard.ZstdError) as error:
        raise TamperedError(f"The delta cannot be applied: {error}.") from error


def _apply_part(part: Part, payload: bytes, old: BinaryIO | None, out: BinaryIO) -> None:
    size, old_size = total(part.new), total(part.old)
    _require(part.codec in CODECS, "it uses an unknown codec")
    _require(0 < size <= MAX_PART_BYTES and old_size <= MAX_BASE_BYTES, "a part is too large")
    _require(part.codec == "zstd" or old_size in (0, size), "a part differs in size from its base")
    made = memoryview(CODECS[part.codec].decode(payload, gather(old, part.old), part.unit, size))
    _require(len(made) == size, "a part has the wrong size")
    for offset, length in part.new:
        out.seek(offset)
        out.write(made[:length])
        made = made[length:]


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
