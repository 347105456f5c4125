"""A small document that must survive power cuts and a decaying SD card.

It is kept twice, each copy with a checksum. A write replaces the first copy and then the second,
so the first is never the older. A read takes the first sound copy and mends the other.
"""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from ota.durable import write_durably
from ota.formats import decode, digest_of

log = logging.getLogger(__name__)

T = TypeVar("T")


class _Sealed(msgspec.Struct):
    sha256: str
    document: msgspec.Raw


class Record(Generic[T]):
    def __init__(self, path: Path, kind: type[T]) -> None:
        self._copies = (path, path.with_suffix(".copy"))
        self._kind = kind

    def load(self, *, mend: bool = False) -> T | None:
        """Only the folder's owner may mend."""
        documents = [_read(path) for path in self._copies]
        sound = documents[0] or documents[1]
        if sound is None:
            if any(path.exists() for path in self._copies):
                log.error("Both copies of %s are damaged.", self._copies[0])
            return None
        if mend and documents[0] != documents[1]:
            with suppress(OSError):
                _write(self._copies[documents[0] is not None], sound)
        return decode(sound, self._kind, self._copies[0].name)

    def save(self, value: T) -> None:
        document = msgspec.json.encode(value)
        _write(self._copies[0], document)
        with suppress(OSError):  # The value is already durable, and the next start mends the copy.
            _write(self._copies[1], document)


def _read(path: Path) -> bytes | None:
    try:
        sealed = msgspec.json.decode(path.read_bytes(), type=_Sealed)
    except PermissionError:
        raise
    except (OSError, msgspec.MsgspecError, UnicodeDecodeError):
        return None
    document = bytes(sealed.document)
    return document if digest_of(document) == sealed.sha256 else None


def _write(path: Path, document: bytes) -> None:
    sealed = _Sealed(digest_of(document), msgspec.Raw(document))
    write_durably(path, msgspec.json.encode(sealed), private=True)
