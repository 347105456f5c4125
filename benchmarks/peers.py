"""Installs a benchmark's peers beside the development environment, on first use."""

import subprocess
import sys
from pathlib import Path


def use_peers(name: str, packages: str) -> None:
    """Makes them importable. `packages` pins those that are missing here, or too new."""
    if not (folder := Path(sys.prefix, "side", name)).exists():
        install = "-m", "pip", "install", "-q", "--no-deps", "--target", folder
        subprocess.run([sys.executable, *install, *packages.split()], check=True)
    sys.path.insert(0, str(folder))
