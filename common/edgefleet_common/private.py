"""Closes a folder that existed already, or that an earlier version wrote, to other users."""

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


def _close(path: Path) -> bool:
    with suppress(OSError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & _OTHERS:
            path.chmod(mode & ~_OTHERS)
        return not path.stat().st_mode & _OTHERS
    return not path.exists()
