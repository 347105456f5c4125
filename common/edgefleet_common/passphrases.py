"""Reads passphrases as users give them, and writes and reads the files that one locks.

A locked file is an encrypted file whose header is its own key, wrapped with the passphrase.
"""

import io
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, BinaryIO

from edgefleet_common.encryption import (
    MAGIC,
    DecryptionError,
    decrypting,
    encrypting,
    is_encrypted,
    new_key,
    read_header,
)
from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_common.key_wrapping import unwrap_with_passphrase, wrap_with_passphrase

VARIABLE = "EDGEFLEET_PASSPHRASE"
HOW_TO_GIVE = f"Set {VARIABLE}, or give --passphrase-file"
MAX_FILE_BYTES = 4096


class NoPassphraseError(InputError):
    code = "no_passphrase"


def cleaned(text: str, source: object = "The passphrase") -> str:
    """Drops what an editor or a shell may add: a byte order mark, and white space at the ends."""
    if not (passphrase := text.removeprefix("\ufeff").replace("\r\n", "\n").strip()):
        raise InputError(f"{source} is empty, and an empty passphrase would protect nothing.")
    return passphrase


def read_passphrase(path: Path) -> str:
    """Reads a file of text, which may be a pipe."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the passphrase from {path}: {error.strerror}.") from error
    if len(data) > MAX_FILE_BYTES:
        raise TooLargeError(f"{path} has over {MAX_FILE_BYTES} bytes, too many for a passphrase.")
    try:
        return cleaned(data.decode(), path)
    except UnicodeDecodeError:  # Whose message would show a part of it.
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def is_locked(path: Path) -> bool:
    """Whether a file needs a passphrase. One that cannot be read is left to its reader."""
    try:
        with path.open("rb") as file:
            return is_encrypted(file.read(len(MAGIC)))
    except OSError:
        return False


def locking(out: IO[bytes], passphrase: str) -> AbstractContextManager[BinaryIO]:
    key = new_key()
    return encrypting(out, key, wrap_with_passphrase(key, cleaned(passphrase)))


def unlocking(file: IO[bytes], passphrase: str | None, name: object) -> BinaryIO:
    """Returns a seekable reader of a locked file. `name` is for messages."""
    if passphrase is None:
        raise NoPassphraseError(f"{name} is locked. {HOW_TO_GIVE}.")
    try:
        key = unwrap_with_passphrase(read_header(file) or b"", cleaned(passphrase))
        return decrypting(file, key)
    except DecryptionError as error:
        raise type(error)(f"Cannot unlock {name}. {error}") from None


def lock(data: bytes, passphrase: str) -> bytes:
    with locking(out := io.BytesIO(), passphrase) as plain:
        plain.write(data)
    return out.getvalue()


def unlock(data: bytes, passphrase: str | None, name: object) -> bytes:
    return unlocking(io.BytesIO(data), passphrase, name).read()
