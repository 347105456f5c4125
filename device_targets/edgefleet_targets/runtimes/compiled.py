"""Guards a runtime's compiled forms of a model: engines, blobs and timing caches.

A damaged engine can crash its runtime or answer wrongly, so none is used unless its hash is the
one recorded after it was built. Adapters keep their files in a folder named for their version.
"""

import hashlib
import shutil
from pathlib import Path

from edgefleet_common.errors import ModelError
from edgefleet_targets.runtimes import Adapter, LoadRequest, Runtime

CHECKSUM_FILE = "seal.sha256"


def open_with_cache(adapter: Adapter, request: LoadRequest) -> Runtime:
    folder = request.cache
    if folder is None:
        return adapter.open_model(request)
    reused = _is_intact(folder)
    if not reused:
        shutil.rmtree(folder, ignore_errors=True)
    try:
        runtime = adapter.open_model(request)
    except ModelError:
        if not reused:
            raise
        shutil.rmtree(folder, ignore_errors=True)  # Whole, but made for an earlier driver.
        runtime = adapter.open_model(request)
    _record_checksum(folder)
    return runtime


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / CHECKSUM_FILE).read_bytes() == _digest(folder)
    except OSError:
        return False


def _record_checksum(folder: Path) -> None:
    try:
        if not _is_intact(folder):
            (folder / CHECKSUM_FILE).write_bytes(_digest(folder))
    except OSError:
        pass  # Nothing was cached, or the disk is full. The next start compiles again.


def _digest(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != CHECKSUM_FILE:
            digest.update(bytes(path.relative_to(folder)))
            with path.open("rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
    return digest.hexdigest().encode()
