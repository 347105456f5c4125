"""Answers devices' requests for chunks of named objects. See `edgefleet_ota.transfer.names`."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import BinaryIO

import msgspec

from edgefleet_common.encryption import DecryptionError
from edgefleet_ota.errors import NotFoundError, RejectedError
from edgefleet_ota.formats import decode
from edgefleet_ota.transfer import names
from edgefleet_ota.transfer.chunks import Chunk, Fetch, Outcome
from edgefleet_ota.transfer.source import CHUNK_BYTES
from edgefleet_ota.trust.envelope import Time
from edgefleet_server.devices.permits import NotYetError, Permits
from edgefleet_server.errors import DamagedError
from edgefleet_server.fleet import Work
from edgefleet_server.mqtt.message_queue import Message
from edgefleet_server.registry.deltas import Deltas
from edgefleet_server.store.blobs import Blobs
from edgefleet_server.trust import repository

log = logging.getLogger(__name__)

_DIGEST = re.compile(r"[0-9a-f]{64}")


def answers(work: Work, deltas: Deltas, messages: list[Message]) -> Iterator[tuple[str, Chunk]]:
    permits = Permits(work, {message.device for message in messages})
    document = cache(partial(_document, work, deltas))
    with closing(_OpenFile(work.blobs)) as file:
        for device, _, payload in messages:
            try:
                request = decode(payload, Fetch, "request")
            except RejectedError:
                continue
            yield device, _answer(request, device, permits, file, document)


class _OpenFile:
    """Keeps the last file open, because opening an encrypted one costs more than a chunk of it."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs, self._stack = blobs, ExitStack()
        self._last: tuple[str, BinaryIO, int] | None = None

    def chunk(self, sha256: str, offset: int) -> tuple[int, bytes]:
        """Returns the file's size, and its bytes at `offset`."""
        if not self._last or self._last[0] != sha256:
            self.close()
            if not self._blobs.is_at_hand(sha256):
                raise NotYetError
            file = self._stack.enter_context(self._blobs.open(sha256))
            self._last = sha256, file, file.seek(0, os.SEEK_END)
        _, file, size = self._last
        file.seek(min(offset, size))
        return size, file.read(CHUNK_BYTES)

    def close(self) -> None:
        self._last = None
        self._stack.close()


def _answer(
    request: Fetch,
    device: str,
    permits: Permits,
    file: _OpenFile,
    document: Callable[[str], bytes | None],
) -> Chunk:
    try:
        name = _permitted(request.name, device, permits)
        kind, _, sha256 = name.partition("/")
        if kind == "file":
            size, data = file.chunk(sha256, request.offset)
        elif (whole := document(name)) is not None:
            size, data = len(whole), whole[request.offset : request.offset + CHUNK_BYTES]
        else:
            return Chunk(Outcome.BUSY, request.stream, request.offset)
    except NotYetError:
        return Chunk(Outcome.BUSY, request.stream, request.offset)
    except (NotFoundError, FileNotFoundError):
        return Chunk(Outcome.NOT_FOUND, request.stream, request.offset)
    except (DamagedError, DecryptionError):
        log.error("%s is damaged. Publish its release again.", request.name)
        return Chunk(Outcome.NOT_FOUND, request.stream, request.offset)
    return Chunk(Outcome.FOUND, request.stream, request.offset, size, data)


def _permitted(name: str, device: str, permits: Permits) -> str:
    """Returns the name of the object to send.

    A base that the device may not have counts as none.
    """
    match name.split("/"):
        case ["file", sha256] if _DIGEST.fullmatch(sha256) and permits.allow(device, sha256):
            return name
        case ["delta", result, base] if _DIGEST.fullmatch(result) and permits.allow_result(
            device, result
        ):
            return name if permits.allow_base(device, base) else names.delta(result, None)
        case ["metadata" | "time", *_]:
            return name
    raise NotFoundError


def _document(work: Work, deltas: Deltas, name: str) -> bytes | None:
    """Returns an object that is not a file, or None while it is being made."""
    match name.split("/"):
        case ["metadata", role, version] if re.fullmatch(r"newest|\d{1,9}", version):
            if row := repository.stored(work, role, None if version == "newest" else int(version)):
                return row.text.encode()
        case ["time", nonce]:
            # Devices keep it, and refuse any bundle that expired before it.
            return msgspec.json.encode(repository.sealed(work, Time(nonce, int(work.time.trusted))))
        case ["delta", result, base]:
            offer = deltas.offer(work, result, base)
            return msgspec.json.encode(offer) if offer else None
    raise NotFoundError
