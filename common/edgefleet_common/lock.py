"""Keeps two processes from owning one folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgefleet_common.errors import EdgefleetError


class InUseError(EdgefleetError):
    code = "in_use"


@contextmanager
def owning(folder: Path, owner: str, *, shared: bool = False) -> Iterator[int]:
    """Locks the folder itself, so it works on a full or read-only disk and never goes stale.

    A process that inherits the descriptor holds the lock too.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InUseError(
                f"Another {owner} is using {folder}. Stop it, or choose another folder."
            ) from None
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Holds a lock file, after waiting for it. It is a file, as NFS shares no lock on a folder."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
