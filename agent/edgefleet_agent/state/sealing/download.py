"""Downloads a file so that a restart loses none of it, and none of it is plain on the disk.

One encrypted stream cannot be continued after a power cut. So each chunk is encrypted by itself,
and the download resumes from the first that does not decrypt.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from edgefleet_agent.state.sealing.files import checked
from edgefleet_common.encryption import DecryptionError, decrypt, encrypt
from edgefleet_ota.errors import TamperedError
from edgefleet_ota.transfer import names
from edgefleet_ota.transfer.source import CHUNK_BYTES, Source, bounded

_LENGTH_BYTES = 4


class SealedDownload:
    def __init__(self, folder: Path, sha256: str, key: bytes) -> None:
        self.path, self._sha256, self._key = folder / f"{sha256}.sealed.part", sha256, key

    def complete(self, source: Source, size: int) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b") as file:
            held = end = file.seek(0)
            for chunk in self._intact_chunks(file):
                held, end = held + len(chunk), file.tell()
            file.truncate(end)
            for chunk in (
                bounded(source, names.file(self._sha256), held, size) if held < size else ()
            ):
                stored = encrypt(chunk, self._key)
                file.write(len(stored).to_bytes(_LENGTH_BYTES, "big") + stored)
                file.flush()

    def blocks(self) -> Iterator[bytes]:
        """The whole file. If it differs from its hash, it is deleted, and the last step raises."""
        try:
            with self.path.open("rb") as file:
                yield from checked(self._intact_chunks(file), self._sha256)
        except TamperedError:
            self.path.unlink()
            raise

    def _intact_chunks(self, file: BinaryIO) -> Iterator[bytes]:
        with suppress(DecryptionError):
            while 0 < (length := int.from_bytes(file.read(_LENGTH_BYTES), "big")) < 2 * CHUNK_BYTES:
                yield decrypt(file.read(length), self._key)
