"""Checks whether the server's disk can take a write."""

import shutil
import tempfile
from pathlib import Path

MIN_BYTES = 4 * 2**20  # With less, the database's next checkpoint may not fit.


def disk_problem(*folders: Path) -> str | None:
    """Says why a folder takes no writes, or None.

    It writes a little too, because free space says nothing of quotas, inodes or a remount.
    """
    for folder in folders:
        try:
            if (free := shutil.disk_usage(folder).free) < MIN_BYTES:
                return f"The disk is full: {free / 1e6:.0f} MB is free."
            with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
                probe.write(bytes(4096))
        except OSError as error:
            return f"The disk takes no writes: {error.strerror}."
    return None
