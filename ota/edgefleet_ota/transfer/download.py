"""Downloads a file so that a restart loses none of it, in constant memory.

Beside the partial file lies a checksum of each chunk. Neither is flushed: after a power cut, the
download resumes from the first chunk that does not match its checksum.
"""

import hashlib
import zlib
from pathlib import Path
from typing import BinaryIO

from edgefleet_ota.errors import TamperedError
from edgefleet_ota.transfer import names
from edgefleet_ota.transfer.source import CHUNK_BYTES, Source, bounded

_CHECKSUM_BYTES = 4


def download(source: Source, sha256: str, size: int, folder: Path) -> Path:
    """The whole file, verified, under `folder`. It is the caller's to move or delete."""
    folder.mkdir(parents=True, exist_ok=True)
    partial, sums = folder / f"{sha256}.part", folder / f"{sha256}.sums"
    digest = hashlib.sha256()
    try:
        with partial.open("a+b") as file, sums.open("a+b") as checksums:
            held = _keep_intact_chunks(file, checksums, digest)
            for chunk in bounded(source, names.file(sha256), held, size) if held < size else ():
                digest.update(chunk)
                for output, data in ((file, chunk), (checksums, _checksum(chunk))):
                    output.write(data)
                    output.flush()
        if digest.hexdigest() != sha256:
            raise TamperedError(f"The file {sha256[:12]} differs from its signed hash.")
    except TamperedError:
        partial.unlink()
        sums.unlink()
        raise
    return partial


def _keep_intact_chunks(file: BinaryIO, checksums: BinaryIO, digest: "hashlib._Hash") -> int:
    file.seek(0)
    checksums.seek(0)
    held = chunks = 0
    while (chunk := file.read(CHUNK_BYTES)) and checksums.read(_CHECKSUM_BYTES) == _checksum(chunk):
        digest.update(chunk)
        held += len(chunk)
        chunks += 1
    for output, length in ((file, held), (checksums, chunks * _CHECKSUM_BYTES)):
        output.truncate(length)
        output.seek(length)
    return held


def _checksum(chunk: bytes) -> bytes:
    return zlib.crc32(chunk).to_bytes(_CHECKSUM_BYTES, "big")
