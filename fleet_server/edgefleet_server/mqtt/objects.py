"""Answers devices' requests for chunks of named objects. See `edgefleet_ota.transfer.names`."""

import os
import re
from collections.abc import Callable, Iterator
from functools import cache, partial

import msgspec

from edgefleet_ota.errors import NotFoundError, RejectedError
from edgefleet_ota.formats import decode
from edgefleet_ota.transfer import names
from edgefleet_ota.transfer.chunks import Chunk, Fetch, Outcome
from edgefleet_ota.transfer.source import CHUNK_BYTES
from edgefleet_ota.trust.envelope import Time
from edgefleet_server.devices.permits import NotYetError, Permits
from edgefleet_server.fleet import Work
from edgefleet_server.mqtt.message_queue import Message
from edgefleet_server.registry.deltas import Deltas
from edgefleet_server.trust import repository

_DIGEST = re.compile(r"[0-9a-f]{64}")


def answers(work: Work, deltas: Deltas, messages: list[Message]) -> Iterator[tuple[str, Chunk]]:
    permits = Permits(work, {message.device for message in messages})
    document = cache(partial(_document, work, deltas))
    for device, _, payload in messages:
        try:
            request = decode(payload, Fetch, "request")
        except RejectedError:
            continue
        yield device, _answer(work, request, device, permits, document)


def _answer(
    work: Work,
    request: Fetch,
    device: str,
    permits: Permits,
    document: Callable[[str], bytes | None],
) -> Chunk:
    try:
        name = _permitted(request.name, device, permits)
        kind, _, sha256 = name.partition("/")
        if kind == "file":
            if (path := work.blobs.path_soon(sha256)) is None:
                return Chunk(Outcome.BUSY, request.stream, request.offset)
            with path.open("rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                data = os.pread(file.fileno(), CHUNK_BYTES, min(request.offset, size))
        elif (whole := document(name)) is not None:
            size, data = len(whole), whole[request.offset : request.offset + CHUNK_BYTES]
        else:
            return Chunk(Outcome.BUSY, request.stream, request.offset)
    except NotYetError:
        return Chunk(Outcome.BUSY, request.stream, request.offset)
    except (NotFoundError, FileNotFoundError):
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
