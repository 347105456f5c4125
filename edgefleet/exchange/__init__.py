"""A release in the forms that other tools read."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from device_targets.errors import InputError


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder that becomes `path` once the block has succeeded."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} is in the way. Move it, or choose another place.")
    path.parent.mkdir(parents=True, exist_ok=True)
    holder = Path(tempfile.mkdtemp(prefix=".writing-", dir=path.parent))
    try:
        (draft := holder / "draft").mkdir()  # With the usual permissions, which `holder` lacks.
        yield draft
        draft.rename(path)
    finally:
        shutil.rmtree(holder)
