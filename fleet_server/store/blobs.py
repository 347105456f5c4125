"""Files named by their SHA-256. One appears only once it is whole."""

import secrets
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path

from ota.durable import make_folder, move_durably
from ota.formats import digest_of_file


class Blobs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._drafts = folder / ".drafts"
        make_folder(self._drafts)

    def path(self, sha256: str) -> Path:
        return self.folder / sha256

    def size(self, sha256: str) -> int | None:
        try:
            return self.path(sha256).stat().st_size
        except FileNotFoundError:
            return None

    def is_sound(self, sha256: str) -> bool:
        return self.size(sha256) is not None and digest_of_file(self.path(sha256)) == sha256

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """A place to write. What is not kept by the end of the block is deleted."""
        path = self._drafts / secrets.token_hex(8)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def keep(self, draft: Path, expected: str | None = None) -> str | None:
        """The blob's hash, or None if that is not the expected one."""
        sha256 = digest_of_file(draft)
        if expected not in (None, sha256):
            return None
        move_durably(draft, self.path(sha256))
        return sha256

    def keep_only(self, hashes: Container[str], unless_newer_than: float) -> None:
        for path in self.folder.glob("[!.]*"):
            if path.name not in hashes and path.stat().st_mtime < unless_newer_than:
                path.unlink()

    def drop_drafts(self) -> None:
        for path in self._drafts.iterdir():
            path.unlink()
