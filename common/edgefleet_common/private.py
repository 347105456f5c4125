"""Keeps a folder for its owner: closed to other users, and with no file that only root can use."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def close_to_others(folder: Path, own: Sequence[str]) -> list[Path]:
    """Closes the entries that match `own`, and the folder unless it is shared with other things.

    It returns those entries that stay open, as on a read-only disk or one that has no modes.
    """
    try:
        entries = [it for it in folder.iterdir() if it.name != "lost+found"]
        shared = bool(folder.stat().st_mode & stat.S_ISVTX)
    except OSError:
        return []
    ours = [it for it in entries if any(fnmatch(it.name, pattern) for pattern in own)]
    exposed = [it for it in ours if not _close(it)]
    if len(ours) == len(entries) and not shared:
        _close(folder)
    return exposed if folder.stat().st_mode & _OTHERS else []


def give_to_owner(folder: Path) -> None:
    """Hands over what root has just written into the folder of a service."""
    if os.geteuid() != 0 or (owner := folder.stat()).st_uid == 0:
        return
    for _, folders, files, parent in os.fwalk(folder.resolve()):
        for name in (*folders, *files):
            if os.stat(name, dir_fd=parent, follow_symlinks=False).st_uid == 0:
                os.chown(name, owner.st_uid, owner.st_gid, dir_fd=parent, follow_symlinks=False)


def _close(path: Path) -> bool:
    with suppress(OSError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & _OTHERS:
            path.chmod(mode & ~_OTHERS)
        return not path.stat().st_mode & _OTHERS
    return not path.exists()
