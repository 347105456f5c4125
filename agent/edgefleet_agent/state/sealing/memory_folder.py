"""Folders in memory, in which a sealed model is plain while a worker loads it.

Runtimes take paths, look for weights beside a model, and write their engines into a folder. A file
that a runtime has mapped stays in memory, without a name, until its worker ends.
"""

import fcntl
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from edgefleet_ota.formats import digest_of

SHARED_MEMORY = Path("/dev/shm")
NO_SHARED_MEMORY = f"Sealed models need a tmpfs at {SHARED_MEMORY} that the agent can write to."


@cache
def has_shared_memory() -> bool:
    with suppress(OSError):
        mounts = [it.split()[1:3] for it in Path("/proc/mounts").read_text("latin-1").splitlines()]
        kinds = [kind for place, kind in mounts if place == str(SHARED_MEMORY.resolve())]
        return kinds[-1:] == ["tmpfs"] and os.access(SHARED_MEMORY, os.W_OK)
    return False


def lack_of_room(needed: int, *, ever: bool = False) -> str | None:
    """Why a model cannot be decrypted now, or `ever`, if that is so."""
    if not has_shared_memory():
        return NO_SHARED_MEMORY
    usage = shutil.disk_usage(SHARED_MEMORY)
    room, words = (usage.total, "has only") if ever else (usage.free, "has room for")
    sizes = f"{needed / 1e6:.1f} MB in {SHARED_MEMORY}, which {words} {room / 1e6:.1f} MB"
    return f"A sealed model needs {sizes}." if needed > room else None


class MemoryFolders:
    """A slot has the same path each time, because OpenVINO finds its engines by that."""

    def __init__(self, state_folder: Path) -> None:
        self.prefix = f"edgefleet-{digest_of(os.fsencode(state_folder.absolute()))[:16]}-"
        self._in_use: set[Path] = set()
        self._lock = threading.Lock()

    @contextmanager
    def borrow(self, slot: str) -> Iterator[tuple[Path, bool]]:
        """Yields a folder with no files, and whether it is the slot's usual one."""
        usual = folder = SHARED_MEMORY / f"{self.prefix}{slot[:16]}"
        with self._lock:
            with suppress(FileExistsError):
                usual.mkdir(0o700)
            if usual in self._in_use or not _is_private(usual):
                folder = Path(tempfile.mkdtemp(prefix=self.prefix, dir=SHARED_MEMORY))
            self._in_use.add(folder)
        try:
            _delete_files(folder)
            yield folder, folder == usual
        finally:
            # The folders stay, because a runtime may write another engine later.
            _delete_files(folder)
            with self._lock:
                self._in_use.remove(folder)

    def clear(self) -> None:
        """Also deletes what an agent that was killed has left."""
        for folder in SHARED_MEMORY.glob(f"{self.prefix}*"):
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def filling(folder: Path) -> Iterator[Callable[[], None]]:
    """Holds up `await_filled`, in any process, until the function that it yields is called."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield lambda: fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


def await_filled(folder: Path) -> None:
    with filling(folder) as release:
        release()


def _is_private(folder: Path) -> bool:
    about = folder.lstat()
    is_closed = not about.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return stat.S_ISDIR(about.st_mode) and about.st_uid == os.geteuid() and is_closed


def _delete_files(folder: Path) -> None:
    for path in filter(Path.is_file, list(folder.rglob("*"))):
        path.unlink(missing_ok=True)
