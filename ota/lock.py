"""Keeps two processes from owning one folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from device_targets.errors import EdgefleetError


class InUseError(EdgefleetError):
    code = "in_use"


@contextmanager
def owning(folder: Path, owner: str) -> Iterator[None]:
    """Locks the folder itself, so it works on a full or read-only disk and never goes stale."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InUseError(
                f"Another {owner} is using {folder}. Stop it, or choose another folder."
            ) from None
        yield
    finally:
        os.close(descriptor)
