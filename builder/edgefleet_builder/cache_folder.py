"""The folder of the builder's caches, and the limit on their size."""

import os
import shutil
from pathlib import Path

MAX_BYTES = 4 * 2**30


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("EDGEFLEET_CACHE") or home / "edgefleet").absolute()


def prune(folder: Path) -> None:
    """Removes the entries that were used longest ago, but never the newest."""
    total = 0
    for place, entry in enumerate(sorted(folder.iterdir(), key=lambda it: -it.stat().st_mtime)):
        total += sum(file.stat().st_size for file in entry.rglob("*"))
        if place and total > MAX_BYTES:
            shutil.rmtree(entry)
