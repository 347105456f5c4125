"""Files named by the SHA-256 of their content, in a folder. One appears only once it is whole."""

import hashlib
import secrets
import shutil
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from edgefleet_common.durable import make_folder, move_durably
from edgefleet_ota.formats import BLOCK_BYTES
from edgefleet_server.errors import DamagedError
from edgefleet_server.vault import Vault

FOLDER = "files"  # Also the place of them all, to the vault: a draft has no name yet.


class Blobs:
    def __init__(self, folder: Path, vault: Vault) -> None:
        self.folder, self._vault = folder, vault
        self._drafts = folder / ".drafts"
        make_folder(folder, 0o700)
        make_folder(self._drafts, 0o700)

    def fetch(self, sha256: str) -> None:
        """Brings a blob to this machine, if it exists. Those of a folder are here already."""

    def is_at_hand(self, sha256: str) -> bool:
        """Fetches without waiting. It is false while a download is under way."""
        return True

    def open(self, sha256: str) -> AbstractContextManager[BinaryIO]:
        """Opens a fetched blob, to be read anywhere. Raises FileNotFoundError or DamagedError."""
        return self._vault.opening(self.folder / sha256, FOLDER)

    def reading(self, sha256: str) -> AbstractContextManager[BinaryIO]:
        """Opens a blob to be read once, from start to end. It need not be fetched."""
        return self.open(sha256)

    def fetching(self, sha256: str) -> AbstractContextManager[BinaryIO]:
        """Fetches a blob, and opens it."""
        self.fetch(sha256)
        return self.open(sha256)

    def read(self, sha256: str) -> bytes:
        with self.fetching(sha256) as file:
            return file.read()

    def size(self, sha256: str) -> int | None:
        try:
            return self._vault.plain_size((self.folder / sha256).stat().st_size)
        except FileNotFoundError:
            return None

    def is_intact(self, sha256: str) -> bool:
        return self.is_intact_here(sha256)

    def is_intact_here(self, sha256: str) -> bool:
        return digest_if_whole(self.open(sha256)) == sha256

    def listing(self) -> dict[str, float]:
        """Returns when each blob was written, by its hash."""
        written = {}
        for path in self.folder.glob("[!.]*"):
            with suppress(FileNotFoundError):
                written[path.name] = path.stat().st_mtime
        return written

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """Yields a path for `writing`. What is not kept by the end of the block is deleted."""
        path = self._drafts / secrets.token_hex(8)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    @contextmanager
    def writing(self, draft: Path) -> Iterator[BinaryIO]:
        with draft.open("wb") as out, self._vault.writing(out, FOLDER) as plain:
            yield plain

    @contextmanager
    def draft_of(self, file: BinaryIO) -> Iterator[Path]:
        with self.draft() as draft:
            with self.writing(draft) as out:
                shutil.copyfileobj(file, out)
            yield draft

    def size_of_draft(self, draft: Path) -> int:
        return self._vault.plain_size(draft.stat().st_size)

    def keep(self, draft: Path, expected: str | None = None) -> str | None:
        """Stores a draft and returns its hash, or None if that is not the expected one."""
        sha256 = digest_if_whole(self._vault.opening(draft, FOLDER))
        if sha256 is None or expected not in (None, sha256):
            return None
        self._store(draft, sha256)
        return sha256

    def drop(self, sha256: str) -> None:
        (self.folder / sha256).unlink(missing_ok=True)

    def trim_cache(self, stored: Container[str]) -> None:
        """Drops cached blobs that are not in use. A folder has no cache."""

    def drop_drafts(self, written_before: float) -> None:
        for path in self._drafts.iterdir():
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < written_before:
                    path.unlink()

    def close(self) -> None:
        """Releases connections. A folder has none."""

    def _store(self, draft: Path, sha256: str) -> None:
        draft.chmod(0o600)
        move_durably(draft, self.folder / sha256)


def digest_if_whole(opening: AbstractContextManager[BinaryIO]) -> str | None:
    """Returns a file's SHA-256, or None if it is missing or cannot be decrypted."""
    digest = hashlib.sha256()
    with suppress(FileNotFoundError, DamagedError), opening as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
        return digest.hexdigest()
    return None
