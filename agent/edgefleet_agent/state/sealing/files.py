"""Reads and writes large files in either form, plain or sealed, in constant memory.

A sealed file's header is the hash that its manifest gives, which was checked before it was put in
place. The encryption then vouches for every byte, and no start hashes it again.
"""

import hashlib
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import BinaryIO

from edgefleet_agent.shortage import is_shortage
from edgefleet_agent.state.sealing.vault import Vault
from edgefleet_common.durable import replacing
from edgefleet_common.encryption import (
    MAGIC,
    DecryptionError,
    decrypting,
    encrypting,
    read_header,
)
from edgefleet_ota.errors import TamperedError
from edgefleet_ota.formats import BLOCK_BYTES


def is_sealed(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        if is_shortage(error):
            raise
        return False


def blocks_of(file: BinaryIO) -> Iterator[bytes]:
    return iter(partial(file.read, BLOCK_BYTES), b"")


def plain_blocks(path: Path, vault: Vault, sha256: str = "") -> Iterator[bytes]:
    """A file's content. Raises TamperedError, at the latest in the end, if it is damaged."""
    try:
        with path.open("rb") as file:
            if (header := read_header(file)) is None:
                yield from checked(blocks_of(file), sha256) if sha256 else blocks_of(file)
            elif (reader := decrypting(file, vault.key)) and sha256 in ("", header.decode()):
                yield from blocks_of(reader)
            else:
                raise TamperedError("It is another file.")
    except (DecryptionError, TamperedError, OSError) as error:
        if is_shortage(error):
            raise
        raise TamperedError(f"{path.name} is damaged.") from error


def checked(blocks: Iterable[bytes], sha256: str) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
        yield block
    if digest.hexdigest() != sha256:
        raise TamperedError(f"The file {sha256[:12]} differs from its signed hash.")


def write(path: Path, blocks: Iterable[bytes], key: bytes | None, sha256: str = "") -> None:
    """Replaces a file durably, sealed if there is a `key`. If `blocks` raises, nothing changes."""
    with replacing(path) as file, writing(file, key, sha256) as out:
        for block in blocks:
            out.write(block)


@contextmanager
def writing(file: BinaryIO, key: bytes | None, sha256: str) -> Iterator[BinaryIO]:
    with encrypting(file, key, sha256.encode()) if key else nullcontext(file) as out:
        yield out


def convert(path: Path, vault: Vault, *, sealed: bool, sha256: str = "") -> None:
    """Rewrites a file that is in the other form."""
    if path.is_file() and is_sealed(path) != sealed:
        key = vault.key
        if shutil.disk_usage(path.parent).free < 1.01 * path.stat().st_size + 4 * BLOCK_BYTES:
            raise OSError(f"The disk has no room for a second copy of {path.name}.")
        write(path, plain_blocks(path, vault, sha256), key if sealed else None, sha256)
