"""The two messages of a transfer. Chunks are binary, to spare metered links the cost of base64."""

import struct
import zlib
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

import msgspec

from edgefleet_ota.errors import MalformedError
from edgefleet_ota.formats import FORMAT, Count

_CHECKSUM = struct.Struct("!I")
_HEADER = struct.Struct("!BBIQQ")  # Format, outcome, stream, offset, the object's size.


class Fetch(msgspec.Struct, frozen=True):
    """Asks for the chunk of an object that starts at `offset`."""

    stream: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
    name: Annotated[str, msgspec.Meta(max_length=200)]
    offset: Count
    format: int = FORMAT


class Outcome(IntEnum):
    FOUND = 0
    NOT_FOUND = 1
    BUSY = 2  # It is being made. Ask again.


@dataclass(frozen=True)
class Chunk:
    outcome: Outcome
    stream: int
    offset: int
    size: int = 0
    data: bytes = b""

    def encode(self) -> bytes:
        body = _HEADER.pack(FORMAT, self.outcome, self.stream, self.offset, self.size) + self.data
        return body + _CHECKSUM.pack(zlib.crc32(body))


def parse_chunk(payload: bytes) -> Chunk:
    body = payload[: -_CHECKSUM.size]
    if len(body) < _HEADER.size or _CHECKSUM.pack(zlib.crc32(body)) != payload[len(body) :]:
        raise MalformedError("A chunk is damaged.")
    version, outcome, stream, offset, size = _HEADER.unpack_from(body)
    if version != FORMAT or outcome not in list(Outcome):
        raise MalformedError("A chunk is of an unknown kind.")
    return Chunk(Outcome(outcome), stream, offset, size, body[_HEADER.size :])
