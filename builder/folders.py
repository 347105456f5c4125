"""Where the builder keeps what outlives a build."""

import os
from pathlib import Path


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("EDGEFLEET_CACHE") or home / "edgefleet").absolute()
