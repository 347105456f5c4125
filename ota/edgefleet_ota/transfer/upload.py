"""Files on their way up. The server gives a ticket for each, and takes nothing without one.

A device sends one piece at a time, and hears how much of the file the server has. So any piece can
be lost or repeated, and a transfer goes on from there after any break.
"""

from collections.abc import Callable

import msgspec

from edgefleet_ota.errors import MalformedError, RejectedError
from edgefleet_ota.formats import FORMAT, Count, Digest, digest_of
from edgefleet_ota.transfer.source import CHUNK_BYTES

MAX_BYTES_PER_SECOND = 500_000  # Under what the server takes from one device.


class Piece(msgspec.Struct, frozen=True):
    """It travels as MessagePack, to spare metered links the cost of base64."""

    ticket: Count
    sha256: Digest  # Of the whole file,
    size: Count  # which has so many bytes.
    offset: Count
    data: bytes
    format: int = FORMAT


class Stored(msgspec.Struct, frozen=True):
    ticket: Count
    size: Count  # So far.
    refusal: str | None = None
    format: int = FORMAT


def parse_piece(payload: bytes) -> Piece:
    try:
        return msgspec.msgpack.decode(payload, type=Piece)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedError(f"A piece of a file is malformed: {error}.") from error


def upload(ticket: int, data: bytes, exchange: Callable[[bytes], Stored | None]) -> None:
    """Sends a file. `exchange` sends one message and waits for a reply, or raises to give up."""
    sha256, offset = digest_of(data), 0
    while True:
        piece = Piece(ticket, sha256, len(data), offset, data[offset : offset + CHUNK_BYTES])
        if (reply := exchange(msgspec.msgpack.encode(piece))) is None or reply.ticket != ticket:
            continue
        if reply.refusal:
            raise RejectedError(f"The server refused the file. {reply.refusal}")
        if (offset := reply.size) >= len(data):
            return
