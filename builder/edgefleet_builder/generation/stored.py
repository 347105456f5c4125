"""Keeps the results of a generator's slow steps in the build cache."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from edgefleet_builder.cache_folder import cache_folder, prune
from edgefleet_common.errors import InputError
from edgefleet_ota.formats import digest_of, digest_of_file

CHECKSUMS = "seal.json"


def stored(kind: str, key: object, make: Callable[[Path], None], *, rebuild: bool) -> Path:
    """Returns a folder that `make` has filled, now or for the same key before.

    The files are used where they lie, as they may be gigabytes. A damaged entry is made again.
    """
    entry = cache_folder() / kind / digest_of(msgspec.json.encode(key, order="deterministic"))
    with suppress(OSError, msgspec.MsgspecError):
        if not rebuild and checksums(entry) == _digests(entry):
            entry.touch()
            return entry
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{kind}-", dir=cache_folder()) as name:
            (draft := Path(name, "entry")).mkdir()
            make(draft)
            (draft / CHECKSUMS).write_bytes(msgspec.json.encode(_digests(draft)))
            shutil.rmtree(entry, ignore_errors=True)
            draft.rename(entry)
    except OSError as error:
        advice = "Set EDGEFLEET_CACHE to a folder with room for three times the model."
        raise InputError(f"Cannot write to {cache_folder()}: {error.strerror}. {advice}") from error
    prune(entry.parent)
    return entry


def checksums(entry: Path) -> dict[str, str]:
    return msgspec.json.decode((entry / CHECKSUMS).read_bytes(), type=dict[str, str])


def code_of(*names: str) -> list[str]:
    """The digests of some modules, by their paths from here, for the key of what they make."""
    return [digest_of_file(Path(__file__).parent / f"{it}.py") for it in names]


def _digests(folder: Path) -> dict[str, str]:
    return {it.name: digest_of_file(it) for it in folder.iterdir() if it.name != CHECKSUMS}
