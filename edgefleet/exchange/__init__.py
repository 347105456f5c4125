"""Converts a release to and from the forms that other tools read."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgefleet_common.errors import InputError


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder, whose contents move to `path` if the block succeeds."""
    if (exists := path.exists()) and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} already exists. Move it, or choose another place.")
    path.parent.mkdir(parents=True, exist_ok=True)
    # An empty folder may be a mount or the current one, which nothing can replace.
    holder = Path(tempfile.mkdtemp(prefix=".writing-", dir=path if exists else path.parent))
    try:
        (draft := holder / "draft").mkdir()  # With the usual permissions, which `holder` lacks.
        yield draft
        for entry in list(draft.iterdir()) if exists else [draft]:
            entry.rename(path / entry.name if exists else path)
    finally:
        shutil.rmtree(holder)
