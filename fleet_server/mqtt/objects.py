"""Answers a device's request for one chunk of a named object. See `ota.transfer.names`."""

import os
import re
from collections.abc import Callable

import msgspec

from fleet_server.fleet import Fleet
from fleet_server.registry.deltas import Deltas
from fleet_server.trust import repository
from ota.errors import NotFoundError
from ota.transfer.chunks import Chunk, Fetch, Outcome
from ota.transfer.source import CHUNK_BYTES
from ota.trust.envelope import Time

_DIGEST = re.compile(r"[0-9a-f]{64}")


def answer(fleet: Fleet, deltas: Deltas, request: Fetch, allowed: Callable[[str], bool]) -> Chunk:
    try:
        kind, sha256, *_ = f"{request.name}/".split("/")
        if kind in ("file", "delta") and not (_DIGEST.fullmatch(sha256) and allowed(sha256)):
            raise NotFoundError
        if kind == "file":
            if (path := fleet.blobs.path_soon(sha256)) is None:
                return Chunk(Outcome.BUSY, request.stream, request.offset)
            with path.open("rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                data = os.pread(file.fileno(), CHUNK_BYTES, min(request.offset, size))
        elif (whole := _document(fleet, deltas, request.name)) is not None:
            size, data = len(whole), whole[request.offset :][:CHUNK_BYTES]
        else:
            return Chunk(Outcome.BUSY, request.stream, request.offset)
    except (NotFoundError, FileNotFoundError):
        return Chunk(Outcome.NOT_FOUND, request.stream, request.offset)
    return Chunk(Outcome.FOUND, request.stream, request.offset, size, data)


def _document(fleet: Fleet, deltas: Deltas, name: str) -> bytes | None:
    """None while it is being made."""
    match name.split("/"):
        case ["metadata", role, version] if re.fullmatch(r"newest|\d{1,9}", version):
            with fleet.read() as work:
                row = repository.stored(work, role, None if version == "newest" else int(version))
                if row:
                    return row.text.encode()
        case ["time", nonce]:
            with fleet.read() as work:
                return msgspec.json.encode(repository.sealed(work, Time(nonce, int(work.now))))
        case ["delta", result, base]:
            offer = deltas.offer(result, base)
            return msgspec.json.encode(offer) if offer else None
    raise NotFoundError
