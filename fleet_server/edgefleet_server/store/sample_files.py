"""The files of samples, in a folder or a bucket.

Each belongs to one sample, and none is cached, so deleting it leaves no copy.
"""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from edgefleet_common.durable import flush, make_folder, write_durably
from edgefleet_common.lock import taking_turns
from edgefleet_server.vault import Vault

if TYPE_CHECKING:
    from edgefleet_server.store.bucket import Bucket

FOLDER = "samples"
_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}(\.jpg)?")


def place_of(name: str) -> str:
    return f"{FOLDER}/{name}"


class SampleFiles:
    def __init__(self, folder: Path, vault: Vault) -> None:
        self.folder, self._vault = folder, vault
        self.partial = folder / ".partial"  # With a folder for each device, even beside a bucket.

    def create(self) -> None:
        make_folder(self.folder, 0o700)
        make_folder(self.partial, 0o700)

    def changing(self) -> AbstractContextManager[None]:
        """Takes the turn to add or delete samples, among all replicas.

        Enter it before any write transaction.
        """
        return taking_turns(self.folder / ".lock")

    def write(self, name: str, data: bytes) -> None:
        self._put(name, self._vault.encrypt(data, place_of(name)))

    def read(self, name: str) -> bytes:
        """Raises FileNotFoundError or DamagedError."""
        return self._vault.decrypt(self._get(name), place_of(name))

    def names(self) -> Iterator[str]:
        return filter(_NAME.fullmatch, (path.name for path in self.folder.glob("*")))

    def drop(self, *names: str) -> None:
        for name in names:
            (self.folder / name).unlink(missing_ok=True)
        if names:
            flush(self.folder)

    def drop_drafts(self) -> None:
        """Deletes what a crash left half written. Call it within `changing`."""
        for path in self.folder.glob(".*.draft"):
            path.unlink()

    def drop_partial(self, *, device: str | None = None, model: str | None = None) -> None:
        for path in self.partial.glob(f"{device or '*'}/{'?' * 64}.{model or '*'}"):
            path.unlink(missing_ok=True)

    def close(self) -> None:
        """Releases connections. A folder has none."""

    def _put(self, name: str, stored: bytes) -> None:
        write_durably(self.folder / name, stored, private=True)

    def _get(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()


class BucketSampleFiles(SampleFiles):
    def __init__(self, folder: Path, vault: Vault, bucket: "Bucket") -> None:
        super().__init__(folder, vault)
        self.bucket = bucket

    def names(self) -> Iterator[str]:
        return filter(_NAME.fullmatch, (name for name, _, _ in self.bucket.listing()))

    def drop(self, *names: str) -> None:
        for name in names:
            self.bucket.delete(name)

    def close(self) -> None:
        self.bucket.close()

    def _put(self, name: str, stored: bytes) -> None:
        self.bucket.put(name, stored)

    def _get(self, name: str) -> bytes:
        with self.bucket.reading(name) as file:
            return file.read()
