"""The delta file: MAGIC, then parts. A part is a 4-byte length, a Part as JSON, and its payload.

A part makes some spans of the new file from its payload and some spans of the old. Every size is
bounded, so applying takes little memory whatever a delta says. A delta is not signed: only the
result is trusted, once it matches the hash in the manifest.
"""

import os
from typing import Annotated, BinaryIO

import msgspec

from edgefleet_ota.formats import FORMAT, Count, Digest

MAGIC = b"EFDELTA1"
SMALLEST_FOR_A_DELTA = 16 * 1024
LENGTH_BYTES = 4
MAX_PART_BYTES = 2**20
MAX_BASE_BYTES = 3 * 2**20
MAX_PAYLOAD_BYTES = 2 * MAX_PART_BYTES
MAX_SPANS = 4096
MAX_HEADER_BYTES = 64 * MAX_SPANS * 2

Span = tuple[Count, Count]  # Offset, length.
Spans = Annotated[tuple[Span, ...], msgspec.Meta(max_length=MAX_SPANS)]


class Part(msgspec.Struct, frozen=True, array_like=True):
    codec: str
    unit: Annotated[int, msgspec.Meta(ge=1, le=MAX_PART_BYTES)]  # Its meaning is the codec's.
    payload_bytes: Annotated[int, msgspec.Meta(ge=0, le=MAX_PAYLOAD_BYTES)]
    new: Spans
    old: Spans


class Offer(msgspec.Struct, frozen=True):
    """Names a delta, which is then fetched like any file."""

    sha256: Digest
    size: Count
    format: int = FORMAT


def total(spans: tuple[Span, ...]) -> int:
    return sum(length for _, length in spans)


def gather(file: BinaryIO | None, spans: tuple[Span, ...]) -> bytes:
    if file is None:
        return b""
    size, parts = file.seek(0, os.SEEK_END), []
    for offset, length in spans:
        file.seek(min(offset, size))
        parts.append(file.read(length))
    return b"".join(parts)
