"""A small document that must survive power cuts, a decaying SD card and a full disk.

It is kept twice, each copy with a checksum. A write replaces the first copy and then the second,
so the first is never the older. A read takes the first sound copy and mends the other.

Each copy ends in blank space. On a full disk a write goes into the room that the copies already
have, which no other program can take. If it is cut short, the other copy is still whole.
"""

import errno
import logging
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from edgefleet_agent.shortage import is_shortage
from edgefleet_common.durable import overwrite_durably, write_durably
from edgefleet_ota.formats import decode, digest_of

log = logging.getLogger(__name__)

RESERVED_BYTES = 32 * 1024  # For the document to grow by. An order takes under 1 KiB.

T = TypeVar("T")


class _Sealed(msgspec.Struct):
    sha256: str
    document: msgspec.Raw


class Record(Generic[T]):
    def __init__(self, path: Path, kind: type[T]) -> None:
        self._copies = (path, path.with_suffix(".copy"))
        self._kind = kind

    def load(self, *, repair: bool = False) -> T | None:
        """Only the folder's owner may mend. That also gives a copy any room that it lacks."""
        documents = [_read(path) for path in self._copies]
        sound = documents[0] or documents[1]
        if sound is None:
            if any(path.exists() for path in self._copies):
                log.error("Both copies of %s are damaged.", self._copies[0])
            return None
        for path, document in zip(self._copies, documents, strict=True) if repair else ():
            with suppress(OSError):
                if document != sound or path.stat().st_size < len(sound) + RESERVED_BYTES // 2:
                    self._put(path, sound)
        return decode(sound, self._kind, self._copies[0].name)

    def save(self, value: T) -> None:
        document = msgspec.json.encode(value)
        self._put(self._copies[0], document)
        with suppress(OSError):  # The value is already durable, and the next start mends the copy.
            self._put(self._copies[1], document)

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
        sealed = msgspec.json.decode(path.read_bytes(), type=_Sealed)
    except (OSError, msgspec.MsgspecError, UnicodeDecodeError) as error:
        if isinstance(error, PermissionError) or is_shortage(error):
            raise
        return None
    document = bytes(sealed.document)
    return document if digest_of(document) == sealed.sha256 else None


def _write(path: Path, document: bytes) -> None:
    write_durably(path, _seal(document) + b" " * RESERVED_BYTES, private=True)


def _overwrite(path: Path, document: bytes) -> None:
    sealed, room = _seal(document), path.stat().st_size if path.exists() else 0
    if len(sealed) > room:
        raise OSError(errno.ENOSPC, "No space left on device", str(path))
    overwrite_durably(path, sealed.ljust(room))


def _seal(document: bytes) -> bytes:
    return msgspec.json.encode(_Sealed(digest_of(document), msgspec.Raw(document)))
