"""Encrypts what the server stores, with its one data key. Without a key it changes nothing.

Whether a file is encrypted is never judged from the file, so a plain one cannot be swapped in. Its
header is a keyed hash of its place, so neither can one that was encrypted for another place.
"""

import base64
import hmac
import io
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

from edgefleet_common import encryption
from edgefleet_common.encryption import DecryptionError
from edgefleet_server.errors import DamagedError

HEADER_BYTES = 16
START_BYTES = 64  # Of a file, which is enough to hold its header.


class Vault:
    def __init__(self, key: bytes | None = None) -> None:
        self._key = key or b""
        self.is_encrypted = key is not None

    def writing(self, out: BinaryIO, place: str) -> AbstractContextManager[BinaryIO]:
        if not self.is_encrypted:
            return nullcontext(out)
        return encryption.encrypting(out, self._key, self._header(place))

    @contextmanager
    def reading(self, file: BinaryIO, place: str, name: object = None) -> Iterator[BinaryIO]:
        """Yields a seekable reader. Damage that is met within the block raises DamagedError."""
        if not self.is_encrypted:
            yield file
            return
        try:
            if not self.has_encrypted(file.read(START_BYTES), place):
                raise DamagedError(f"{name or place} is damaged, or this server did not write it.")
            yield encryption.decrypting(file, self._key)
        except DecryptionError:
            raise DamagedError(f"{name or place} is damaged or cut short.") from None

    @contextmanager
    def opening(self, path: Path, place: str) -> Iterator[BinaryIO]:
        with path.open("rb") as file, self.reading(file, place, path) as plain:
            yield plain

    def encrypt(self, data: bytes, place: str) -> bytes:
        with self.writing(out := io.BytesIO(), place) as plain:
            plain.write(data)
        return out.getvalue()

    def decrypt(self, data: bytes, place: str) -> bytes:
        with self.reading(io.BytesIO(data), place) as plain:
            return plain.read()

    def encrypt_text(self, text: str, place: str) -> str:
        return base64.b64encode(self.encrypt(text.encode(), place)).decode()

    def decrypt_text(self, text: str, place: str) -> str:
        try:
            return self.decrypt(base64.b64decode(text), place).decode()
        except ValueError:
            raise DamagedError(f"{place} is damaged.") from None

    def plain_size(self, stored: int) -> int:
        return encryption.plain_size(stored, HEADER_BYTES) if self.is_encrypted else stored

    def has_encrypted(self, start: bytes, place: str) -> bool:
        """Whether a file that starts so was encrypted with this key, for this place."""
        try:
            return encryption.read_header(io.BytesIO(start)) == self._header(place)
        except DecryptionError:
            return False

    def _header(self, place: str) -> bytes:
        return hmac.digest(self._key, f"place {place}".encode(), "sha256")[:HEADER_BYTES]


PLAIN = Vault()
