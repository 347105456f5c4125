"""Blobs that live in a bucket. The folder is then only a cache, and may be emptied at any time.

Devices are served from the cache, so a wave costs one download, and outlasts the bucket's absence.
"""

import hashlib
import logging
import os
import re
import threading
import time
from collections.abc import Container
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from edgefleet_ota.formats import digest_of_file
from edgefleet_ota.manifest import MAX_MANIFEST_BYTES
from edgefleet_server.errors import StoreError
from edgefleet_server.store.blobs import Blobs

if TYPE_CHECKING:
    from edgefleet_server.store.bucket import Bucket

log = logging.getLogger(__name__)

CACHED_SECONDS = 86_400  # Since the last use.
_HASH = re.compile(r"[0-9a-f]{64}")
_OWNER = "fleet"


class BucketBlobs(Blobs):
    def __init__(self, folder: Path, bucket: "Bucket") -> None:
        super().__init__(folder)
        self.bucket = bucket
        self._downloader = ThreadPoolExecutor(2, "bucket")
        self._lock = threading.Lock()
        self._downloads: dict[str, Future[Path]] = {}

    @property
    def owner(self) -> str | None:
        """The fleet whose files these are. Two in one place would delete each other's."""
        with suppress(FileNotFoundError), self.bucket.reading(_OWNER) as file:
            return file.read(256).decode(errors="replace")
        return None

    def claim(self, fleet: str) -> None:
        with self.draft() as draft:
            draft.write_text(fleet)
            self.bucket.upload(draft, _OWNER)

    def path(self, sha256: str) -> Path:
        if not self._is_cached(sha256):
            with (
                suppress(FileNotFoundError),
                self.reading(sha256) as file,
                self.draft_of(file) as draft,
            ):
                if digest_of_file(draft) == sha256:
                    super()._store(draft, sha256)
                else:
                    log.error("%s is damaged in the bucket. Publish its release again.", sha256)
        return super().path(sha256)

    def path_soon(self, sha256: str) -> Path | None:
        with self._lock:
            if self._is_cached(sha256):
                self._downloads.pop(sha256, None)
                return super().path(sha256)
            if (download := self._downloads.get(sha256)) is None:
                self._downloads[sha256] = self._downloader.submit(self.path, sha256)
            elif download.done():
                try:
                    return self._downloads.pop(sha256).result()
                except StoreError as error:  # Not the device's fault, so it should keep asking.
                    log.warning("%s", error)
        return None

    def reading(self, sha256: str) -> AbstractContextManager[BinaryIO]:
        return self.bucket.reading(sha256)

    def size(self, sha256: str) -> int | None:
        cached = super().size(sha256)
        return self.bucket.size(sha256) if cached is None else cached

    def is_intact(self, sha256: str) -> bool:
        if super().size(sha256) is not None and not super().is_intact(sha256):
            return False
        digest = hashlib.sha256()
        with suppress(FileNotFoundError), self.reading(sha256) as file:
            while block := file.read(2**20):
                digest.update(block)
            return digest.hexdigest() == sha256
        return False

    def listing(self) -> dict[str, float]:
        return {name: at for name, _, at in self.bucket.listing() if _HASH.fullmatch(name)}

    def drop(self, sha256: str) -> None:
        super().drop(sha256)
        self.bucket.delete(sha256)

    def trim_cache(self, stored: Container[str]) -> None:
        """Drops idle blobs, but never a last copy, nor a manifest, which transactions read."""
        for name, used in super().listing().items():
            idle = name in stored and used < time.time() - CACHED_SECONDS
            if idle and (super().size(name) or 0) > MAX_MANIFEST_BYTES:
                super().drop(name)

    def close(self) -> None:
        self._downloader.shutdown(cancel_futures=True)
        self.bucket.close()

    def _is_cached(self, sha256: str) -> bool:
        with suppress(FileNotFoundError):
            os.utime(self.folder / sha256)
            return True
        return False

    def _store(self, draft: Path, sha256: str) -> None:
        self.bucket.upload(draft, sha256)
        super()._store(draft, sha256)
