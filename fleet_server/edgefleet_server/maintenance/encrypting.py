"""Unlocks a server as it starts, encrypts a plain one, and changes its passphrase.

A conversion stores the data key first, marked as converting. Each file is then replaced whole, and
the mark goes last. No server runs while the mark is there, so a power cut only means going on.
"""

import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgefleet_common.durable import flush, overwriting_old, replacing
from edgefleet_common.encryption import new_key
from edgefleet_common.errors import EdgefleetError
from edgefleet_common.lock import owning, taking_turns
from edgefleet_common.private import give_to_owner
from edgefleet_server import settings
from edgefleet_server.commands import uploads
from edgefleet_server.fleet import Fleet
from edgefleet_server.maintenance import store_locations
from edgefleet_server.settings import load_settings, save_settings
from edgefleet_server.store import blobs, data_key, sample_files
from edgefleet_server.store.bucket_blobs import BucketBlobs
from edgefleet_server.store.data_key import DataKey
from edgefleet_server.store.disk import MIN_BYTES
from edgefleet_server.store.sample_files import BucketSampleFiles
from edgefleet_server.vault import PLAIN, START_BYTES, Vault

if TYPE_CHECKING:
    from edgefleet_server.store.bucket import Bucket

log = logging.getLogger(__name__)

# What a crash left half written, what devices will send again, and a database that has moved.
_NOT_NEEDED = (
    "keys/.*.draft",
    "samples/.*.draft",
    "samples/.partial/*/*",
    "uploads/*.*",
    store_locations.LEFT_BEHIND,
)


def unlock_or_encrypt(folder: Path, passphrase: str | None, changes: dict[str, Any]) -> Vault:
    """Returns the vault of a server that is starting, in its turn, with `changes` to its settings.

    With a passphrase, a plain server is encrypted first.
    """
    found = data_key.read(folder, passphrase)
    if passphrase is None:
        return PLAIN
    if found and not found.is_converting:
        return Vault(found.key)
    key = found.key if found else new_key()
    vault = Vault(key)
    saved, wanted = load_settings(folder, {}, vault), load_settings(folder, changes, vault)
    if not data_key.is_new(folder):
        with (
            owning(folder, "server"),  # Not even a replica may run meanwhile.
            closing(Fleet(folder, wanted, vault=vault if found else PLAIN)) as fleet,
        ):
            store_locations.open_or_create(fleet, saved, wanted)  # Or it may be another's bucket.
            _require_room(folder)
            if not found:
                data_key.write(folder, DataKey(key, is_converting=True), passphrase)
            log.warning("Encrypting the server's files. If this is cut short, start it again.")
            _convert(fleet, vault)
            with overwriting_old(folder / settings.FILE):
                save_settings(folder, saved if (folder / settings.FILE).exists() else wanted, vault)
            data_key.write(folder, DataKey(key), passphrase)
    else:
        data_key.write(folder, DataKey(key), passphrase)
    return vault


def set_passphrase(folder: Path, old: str | None, new: str) -> None:
    """Changes the passphrase, even while the server runs. A plain one must be stopped."""
    if data_key.is_new(folder):
        raise store_locations.no_server_in(folder)
    try:
        with taking_turns(folder / store_locations.STARTING_FILE):
            if found := data_key.read(folder, old):
                data_key.write(folder, found, new)
            else:
                unlock_or_encrypt(folder, new, {})
    finally:
        give_to_owner(folder)


def _require_room(folder: Path) -> None:
    largest = max((path.stat().st_size for path, _ in _local_files(folder)), default=0)
    if shutil.disk_usage(folder).free < (needed := largest + largest // 500 + MIN_BYTES):
        raise EdgefleetError(f"Encrypting needs {needed / 1e6:,.0f} MB free in {folder}.")


def _convert(fleet: Fleet, vault: Vault) -> None:
    fleet.blobs.drop_drafts(math.inf)
    for path in [path for pattern in _NOT_NEEDED for path in fleet.folder.glob(pattern)]:
        with overwriting_old(path):
            path.unlink()
            flush(path.parent)
    for path, place in list(_local_files(fleet.folder)):
        _encrypt_file(vault, path, place)
    if isinstance(fleet.blobs, BucketBlobs):
        for name in fleet.blobs.listing():
            _encrypt_object(fleet, vault, fleet.blobs.bucket, name, blobs.FOLDER)
    if isinstance(files := fleet.sample_files, BucketSampleFiles):
        for name in list(files.names()):
            _encrypt_object(fleet, vault, files.bucket, name, sample_files.place_of(name))


def _local_files(folder: Path) -> Iterator[tuple[Path, str]]:
    """Yields each file that is to be encrypted, and its place. The keys come first."""
    for inner in ("keys", sample_files.FOLDER, uploads.FOLDER, blobs.FOLDER):
        for path in filter(Path.is_file, folder.glob(f"{inner}/[!.]*")):
            if (place := f"{inner}/{path.name}") != data_key.FILE:
                yield path, blobs.FOLDER if inner == blobs.FOLDER else place


def _encrypt_file(vault: Vault, path: Path, place: str) -> None:
    with path.open("rb") as file:
        if not vault.has_encrypted(start := file.read(START_BYTES), place):
            with (
                overwriting_old(path),
                replacing(path, private=True) as out,
                vault.writing(out, place) as plain,
            ):
                plain.write(start)
                shutil.copyfileobj(file, plain)


def _encrypt_object(fleet: Fleet, vault: Vault, bucket: "Bucket", name: str, place: str) -> None:
    with fleet.blobs.draft() as draft:
        with bucket.reading(name) as file:
            start = b""
            while len(start) < START_BYTES and (more := file.read(START_BYTES - len(start))):
                start += more
            if vault.has_encrypted(start, place):
                return
            with draft.open("wb") as out, vault.writing(out, place) as plain:
                plain.write(start)
                shutil.copyfileobj(file, plain)
        bucket.upload(draft, name)
