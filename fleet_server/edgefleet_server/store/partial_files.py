"""Files that arrive piece by piece, and outlast a restart.

On an encrypted server each piece is encrypted by itself, and followed by its stored length and by
the file's size so far. Nothing is flushed, so a power cut can leave rubbish at the end. The caller
finds that by the hash of the whole, and starts again.
"""

import os
import struct
from pathlib import Path

from edgefleet_server.errors import DamagedError
from edgefleet_server.vault import Vault

_PLACE = "partial"
_TRAILER = struct.Struct(">II")


def append(vault: Vault, path: Path, offset: int, data: bytes) -> int:
    """Adds a piece if it is the next one, and returns how many bytes the file has."""
    with path.open("a+b") as file:
        size = file.tell()
        if vault.is_encrypted and size >= _TRAILER.size:
            file.seek(-_TRAILER.size, os.SEEK_END)
            _, size = _TRAILER.unpack(file.read())
        if size != offset or not data:
            return size
        size += len(data)
        stored = vault.encrypt(data, _PLACE)
        file.write(stored + _TRAILER.pack(len(stored), size) if vault.is_encrypted else stored)
        return size


def read(vault: Vault, path: Path) -> bytes:
    """Returns the pieces joined, or nothing if one is damaged."""
    stored = path.read_bytes()
    if not vault.is_encrypted:
        return stored
    pieces, end = [], len(stored)
    while (end := end - _TRAILER.size) > 0:
        start = max(0, end - _TRAILER.unpack_from(stored, end)[0])
        try:
            pieces.append(vault.decrypt(stored[start:end], _PLACE))
        except DamagedError:
            return b""
        end = start
    return b"".join(reversed(pieces))
