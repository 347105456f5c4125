"""The one place for writes that must outlast a power cut.

After any of these returns, the change is on the disk. If power fails before that, the path holds
what it held before, or the whole of the new content. Only `overwrite_durably` may leave a mixture.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from edgefleet_common.errors import InputError

AnyPath = str | os.PathLike[str]  # A path as a caller gives it.
_BLOCK_BYTES = 2**20


def write_durably(path: Path, data: bytes, *, private: bool = False) -> None:
    with replacing(path, private=private) as file:
        file.write(data)


def overwrite_durably(path: Path, data: bytes) -> None:
    """Overwrites a file in place, which needs no free space. The caller must keep another copy."""
    with path.open("r+b") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` if the block succeeds. One writer at a time."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file.")
    make_folder(path.parent)
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.unlink(missing_ok=True)
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        with os.fdopen(os.open(draft, flags, 0o600 if private else 0o644), "w+b") as file:
            yield file
        move_durably(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def overwriting_old(path: Path) -> Iterator[None]:
    """Overwrites a file's old content with zeros, once the block has replaced or deleted it.

    Flash, and a file system that copies on write, may keep that content all the same.
    """
    with ExitStack() as stack:
        old = None
        with suppress(FileNotFoundError, PermissionError):
            old = stack.enter_context(path.open("r+b"))
        yield
        if old and (left := os.fstat(old.fileno())).st_nlink == 0:  # Or a copy shares it.
            for at in range(0, left.st_size, _BLOCK_BYTES):
                old.write(bytes(min(_BLOCK_BYTES, left.st_size - at)))
            old.flush()
            os.fsync(old.fileno())


def move_durably(source: Path, path: Path) -> None:
    make_folder(path.parent)
    flush(source)
    source.replace(path)
    flush(path.parent)


def make_folder(path: Path, mode: int = 0o755) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(mode, exist_ok=True)
        flush(path.parent)


def flush_tree(folder: Path) -> None:
    """Flushes a folder and all in it to the disk, after it was written by other means."""
    for path in (*folder.rglob("*"), folder, folder.parent):
        if not path.is_symlink():
            flush(path)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
