"""Files on their way up. The server gives a ticket for each, and takes nothing without one.

A device sends one piece at a time, and hears how much of the file the server has. So any piece can
be lost or repeated, and a transfer goes on from there after any break. Pieces are only as large as
the link carries in a moment, because a status must wait behind each.
"""

import time
from collections.abc import Callable

import msgspec

from edgefleet_ota.errors import MalformedError, RejectedError
from edgefleet_ota.formats import FORMAT, Count, Digest, digest_of
from edgefleet_ota.transfer.source import CHUNK_BYTES

MAX_BYTES_PER_SECOND = 500_000  # Under what the server takes from one device.
FIRST_PIECE_BYTES, LEAST_PIECE_BYTES = 4096, 1024
PIECE_SECONDS = 2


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

    def answers(self, piece: Piece) -> bool:
        """False for a late reply to a repeat. Acting on those would send every piece twice."""
        is_news = self.refusal or self.size != piece.offset or not piece.data
        return self.ticket == piece.ticket and bool(is_news)


def parse_piece(payload: bytes) -> Piece:
    try:
        return msgspec.msgpack.decode(payload, type=Piece)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedError(f"A piece of a file is malformed: {error}.") from error


def upload(
    ticket: int, data: bytes, exchange: Callable[[Piece], Stored | None], *, ask_first: bool = False
) -> None:
    """Sends a file. `exchange` sends one piece and waits for its reply, or raises to give up.

    With `ask_first`, no data goes until the server has said how much it has.
    """
    sha256, offset, size = digest_of(data), 0, FIRST_PIECE_BYTES
    while True:
        start = time.monotonic()
        part = b"" if ask_first else data[offset : offset + size]
        reply = exchange(Piece(ticket, sha256, len(data), offset, part))
        factor = min(2, PIECE_SECONDS / max(time.monotonic() - start, 1e-3))
        size = min(max(int(size * factor), LEAST_PIECE_BYTES), CHUNK_BYTES)
        if reply is None:
            continue
        if reply.refusal:
            raise RejectedError(f"The server refused the file. {reply.refusal}")
        offset, ask_first = reply.size, False
        if offset >= len(data):
            return
