"""Files named by their SHA-256, in a folder. One appears only once it is whole."""

import secrets
import shutil
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from edgefleet_common.durable import make_folder, move_durably
from edgefleet_ota.formats import digest_of_file


class Blobs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._drafts = folder / ".drafts"
        make_folder(folder, 0o700)
        make_folder(self._drafts, 0o700)

    def path(self, sha256: str) -> Path:
        """Returns a blob's path, perhaps after a download. If it is missing, no file is there."""
        return self.folder / sha256

    def path_soon(self, sha256: str) -> Path | None:
        """Returns a blob's path without waiting, or None while a download is under way."""
        return self.folder / sha256

    def reading(self, sha256: str) -> AbstractContextManager[BinaryIO]:
        """Opens a blob to be read once, from start to end."""
        return (self.folder / sha256).open("rb")

    def size(self, sha256: str) -> int | None:
        try:
            return (self.folder / sha256).stat().st_size
        except FileNotFoundError:
            return None

    def is_intact(self, sha256: str) -> bool:
        path = self.folder / sha256
        return path.exists() and digest_of_file(path) == sha256

    def listing(self) -> dict[str, float]:
        """Returns when each blob was written, by its hash."""
        written = {}
        for path in self.folder.glob("[!.]*"):
            with suppress(FileNotFoundError):
                written[path.name] = path.stat().st_mtime
        return written

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """Yields a path to write to. What is not kept by the end of the block is deleted."""
        path = self._drafts / secrets.token_hex(8)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    @contextmanager
    def draft_of(self, file: BinaryIO) -> Iterator[Path]:
        with self.draft() as draft:
            with draft.open("wb") as out:
                shutil.copyfileobj(file, out)
            yield draft

    def keep(self, draft: Path, expected: str | None = None) -> str | None:
        """Stores a draft and returns its hash, or None if that is not the expected one."""
        sha256 = digest_of_file(draft)
        if expected not in (None, sha256):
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
