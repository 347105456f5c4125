"""A small document that must survive power cuts, a decaying SD card and a full disk.

It is kept twice, each copy with a checksum. A write replaces the first copy and then the second,
so the first is never the older. A read takes the first intact copy and repairs the other.

Each copy ends in blank space. On a full disk a write goes into the room that the copies already
have, which no other program can take. If it is cut short, the other copy is still whole.
"""

import errno
import logging
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from edgefleet_agent.shortage import is_shortage
from edgefleet_common.durable import flush, overwrite_durably, write_durably
from edgefleet_ota.formats import decode, digest_of

log = logging.getLogger(__name__)

RESERVED_BYTES = 32 * 1024  # For the document to grow by. An order takes under 1 KiB.

T = TypeVar("T")


class _Checksummed(msgspec.Struct):
    sha256: str
    document: msgspec.Raw


class Record(Generic[T]):
    def __init__(self, path: Path, kind: type[T]) -> None:
        self._copies = (path, path.with_suffix(".copy"))
        self._kind = kind

    @property
    def exists(self) -> bool:
        return any(path.exists() for path in self._copies)

    def load(self, *, repair: bool = False) -> T | None:
        """The document, or None. Only the holder of the folder's lock may `repair` the copies."""
        documents = [_read(path) for path in self._copies]
        intact = documents[0] or documents[1]
        if intact is None:
            if self.exists:
                log.error("Both copies of %s are damaged.", self._copies[0])
            return None
        for path, document in zip(self._copies, documents, strict=True) if repair else ():
            with suppress(OSError):
                # A repair also gives a copy any reserve that it lacks.
                if document != intact or path.stat().st_size < len(intact) + RESERVED_BYTES // 2:
                    self._put(path, intact)
        return decode(intact, self._kind, self._copies[0].name)

    def save(self, value: T) -> None:
        document = msgspec.json.encode(value)
        self._put(self._copies[0], document)
        with suppress(OSError):  # It is already durable, and the next start repairs the copy.
            self._put(self._copies[1], document)

    def save_and_erase(self, value: T) -> None:
        """Saves both copies or raises, and writes zeros where the old ones were."""
        for path in self._copies:
            with ExitStack() as stack:
                old = stack.enter_context(path.open("r+b", buffering=0)) if path.exists() else None
                self._put(path, msgspec.json.encode(value))
                if old and not (about := os.fstat(old.fileno())).st_nlink:
                    old.write(bytes(about.st_size))
                    os.fdatasync(old.fileno())

    def delete(self) -> None:
        for path in reversed(self._copies):  # So that the first is never the older.
            path.unlink(missing_ok=True)
            flush(path.parent)

    def _put(self, path: Path, document: bytes) -> None:
        try:
            _write(path, document)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not path.exists():
                raise
            first, second = self._copies
            if path == first and (before := _read(first)) and _read(second) != before:
                _overwrite(second, before)  # It must stand in while the first is half written.
            _overwrite(path, document)


def _read(path: Path) -> bytes | None:
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=_Checksummed)
    except (OSError, msgspec.MsgspecError, UnicodeDecodeError) as error:
        if isinstance(error, PermissionError) or is_shortage(error):
            raise
        return None
    document = bytes(stored.document)
    return document if digest_of(document) == stored.sha256 else None


def _write(path: Path, document: bytes) -> None:
    write_durably(path, _with_checksum(document) + b" " * RESERVED_BYTES, private=True)


def _overwrite(path: Path, document: bytes) -> None:
    stored, room = _with_checksum(document), path.stat().st_size if path.exists() else 0
    if len(stored) > room:
        raise OSError(errno.ENOSPC, "No space left on device", str(path))
    overwrite_durably(path, stored.ljust(room))


def _with_checksum(document: bytes) -> bytes:
    return msgspec.json.encode(_Checksummed(digest_of(document), msgspec.Raw(document)))
