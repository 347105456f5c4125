"""Keeps the server's samples on this machine between builds. It holds their files, and no more."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from edgefleet.samples.model import ErasedError, Model
from edgefleet_builder.cache_folder import cache_folder
from edgefleet_ota.formats import digest_of, digest_of_file
from edgefleet_ota.sample_index import Entry

Watch = Callable[[int, int], None]  # Takes how many are done, of how many.


def fetch(model: Model, entries: Iterable[Entry], watch: Watch | None = None) -> list[Entry]:
    """Gives each sample the path of its file, and deletes the files that the server has erased."""
    folder, wanted, found = _folder(model), list(entries), []
    for done, entry in enumerate(wanted):
        if watch:
            watch(done, len(wanted))
        path = folder / f"{entry.sha256}{entry.suffix}"
        with suppress(ErasedError):
            if not (path.is_file() and digest_of_file(path) == entry.sha256):
                write_whole(path, model.download(entry))
            found.append(replace(entry, file=str(path)))
    _drop_erased(model, folder, {it.sha256 for it in found})
    return found


def write_whole(path: Path, data: bytes) -> None:
    """Never leaves a part of the file under its name. It is not flushed, as its hash is checked."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _folder(model: Model) -> Path:
    (top := cache_folder() / "samples").mkdir(0o700, parents=True, exist_ok=True)
    (folder := top / digest_of(f"{model.client.url} {model.name}".encode())[:16]).mkdir(
        exist_ok=True
    )
    return folder


def _drop_erased(model: Model, folder: Path, in_use: set[str]) -> None:
    others = {it: it.name.lstrip(".").partition(".")[0] for it in folder.iterdir()}  # Drafts too.
    if erased := set(others.values()) - in_use:
        erased.difference_update(it["sha256"] for it in model.client.each_sample(model.name))
    for path in (path for path, sha256 in others.items() if sha256 in erased):
        path.unlink(missing_ok=True)
