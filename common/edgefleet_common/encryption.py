"""Encrypted files, which stream, and can be read from any offset.

A file is `MAGIC`, the length of a header in four bytes, that header, and the content as
Cobblestone-256 (c2sp.org/chunked-encryption). The header is in the clear, so that it can hold the
file's wrapped key. Its SHA-256 is the scheme's context, so it cannot be changed unnoticed.
"""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, BinaryIO

from cryptography.cobblestone import Cobblestone256Encryptor
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import constant_time, hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from edgefleet_common.errors import InputError

MAGIC = b"\x89edgefleet encrypted 1\n"
MAX_HEADER_BYTES = 2**25  # Room for a key for each of 100,000 devices.
_PREFIX_BYTES = len(MAGIC) + 4
_BUFFER_BYTES = 2**16

# Fixed by the specification.
_LABEL = b"c2sp.org/chunked-encryption@v1+AEAD_AES_256_GCM\0"
_KEY, _NONCE, _SALT, _COMMITMENT, _CHUNK, _TAG = 32, 12, 24, 32, 2**14, 16


class DecryptionError(InputError):
    code = "cannot_decrypt"


def new_key() -> bytes:
    return Cobblestone256Encryptor.generate_key()


def is_encrypted(data: bytes) -> bool:
    return data.startswith(MAGIC)


def plain_size(stored_size: int, header_bytes: int = 0) -> int:
    chunks, rest = divmod(
        stored_size - _PREFIX_BYTES - header_bytes - _SALT - _COMMITMENT, _CHUNK + _TAG
    )
    return max(0, chunks * _CHUNK + rest - _TAG)


def encrypt(data: bytes, key: bytes, header: bytes = b"") -> bytes:
    out = io.BytesIO()
    with encrypting(out, key, header) as plain:
        plain.write(data)
    return out.getvalue()


def decrypt(data: bytes, key: bytes) -> bytes:
    return decrypting(io.BytesIO(data), key).read()


@contextmanager
def encrypting(out: IO[bytes], key: bytes, header: bytes = b"") -> Iterator[BinaryIO]:
    """Yields a stream that writes to `out`. Unless the block succeeds, `out` reads as cut short."""
    encryptor = Cobblestone256Encryptor(key, hashlib.sha256(header).digest())
    out.write(MAGIC + len(header).to_bytes(4, "big") + header)
    with io.BufferedWriter(_Writer(out, encryptor), _BUFFER_BYTES) as plain:
        yield plain
    out.write(encryptor.finalize())


def read_header(file: IO[bytes]) -> bytes | None:
    """The header, not yet verified, or None for a plain file. It leaves the file at its start."""
    file.seek(0)
    prefix = file.read(_PREFIX_BYTES)
    header = None
    if is_encrypted(prefix):
        length = int.from_bytes(prefix[len(MAGIC) :], "big")
        if length > MAX_HEADER_BYTES or len(header := file.read(length)) < length:
            raise DecryptionError("The file is damaged or cut short.")
    file.seek(0)
    return header


def decrypting(file: IO[bytes], key: bytes) -> BinaryIO:
    """A seekable reader, which gives only verified bytes. Closing it leaves `file` open.

    The key and the length are checked at once, and each other part when it is read.
    """
    return io.BufferedReader(_Reader(file, key), _BUFFER_BYTES)


class _Writer(io.RawIOBase):
    def __init__(self, out: IO[bytes], encryptor: Cobblestone256Encryptor) -> None:
        self._out, self._encryptor = out, encryptor

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        part = memoryview(data)[: 16 * _BUFFER_BYTES]
        self._out.write(self._encryptor.update(part))
        return len(part)


class _Reader(io.RawIOBase):
    """The specification's random access, which the library's own decryptor does not offer."""

    def __init__(self, file: IO[bytes], key: bytes) -> None:
        if (header := read_header(file)) is None:
            raise DecryptionError("The file is damaged, or was never encrypted.")
        self._file, self._position = file, 0
        self._size = plain_size(file.seek(0, io.SEEK_END), len(header))
        file.seek(_PREFIX_BYTES + len(header))
        salt, commitment = file.read(_SALT), file.read(_COMMITMENT)
        self._start = file.tell()
        info = _LABEL + salt + hashlib.sha256(header).digest()
        derived = HKDFExpand(hashes.SHA512(), _KEY + _NONCE + _COMMITMENT, info).derive(key)
        if not constant_time.bytes_eq(commitment, derived[_KEY + _NONCE :]):
            raise DecryptionError("The file is damaged, or was encrypted with another key.")
        self._cipher = AESGCM(derived[:_KEY])
        self._nonce = int.from_bytes(derived[_KEY : _KEY + _NONCE], "big")
        # Only the last chunk is short. That is what proves the length.
        last, rest = divmod(self._size, _CHUNK)
        if len(self._chunk(last)) != rest:
            raise DecryptionError("The file is cut short.")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("Cannot seek to before the start of the file.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view, filled = memoryview(buffer).cast("B"), 0
        while filled < len(view) and self._position < self._size:
            index, skipped = divmod(self._position, _CHUNK)
            part = memoryview(self._chunk(index))[skipped : skipped + len(view) - filled]
            view[filled : filled + len(part)] = part
            filled += len(part)
            self._position += len(part)
        return filled

    def readall(self) -> bytes:
        rest = bytearray(max(0, self._size - self._position))
        self.readinto(rest)
        return bytes(rest)

    def _chunk(self, index: int) -> bytes:
        self._file.seek(self._start + index * (_CHUNK + _TAG))
        nonce = (self._nonce ^ index).to_bytes(_NONCE, "big")
        try:
            return self._cipher.decrypt(nonce, self._file.read(_CHUNK + _TAG), None)
        except InvalidTag:
            raise DecryptionError("The file is damaged or cut short.") from None
