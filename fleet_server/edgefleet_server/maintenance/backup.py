"""Backs up a server into one file, and restores it: database, keys, files, samples and wheels.

A backup is a ZIP file of their plain contents, which is locked as a whole with a passphrase.
"""

import io
import re
import shutil
import sqlite3
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import IO

import msgspec
from msgspec.structs import replace

from edgefleet_common.durable import make_folder, move_durably, replacing
from edgefleet_common.encryption import DecryptionError, new_key
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_common.passphrases import (
    HOW_TO_GIVE,
    NoPassphraseError,
    is_locked,
    locking,
    unlocking,
)
from edgefleet_common.private import give_to_owner
from edgefleet_ota.formats import FORMAT, decode, encode_readably
from edgefleet_ota.trust.signing import Signer
from edgefleet_server import settings
from edgefleet_server.errors import DamagedError
from edgefleet_server.fleet import Fleet
from edgefleet_server.governance import access, audit
from edgefleet_server.installer import wheels
from edgefleet_server.maintenance import store_locations
from edgefleet_server.rollouts import restoring
from edgefleet_server.samples import erasing
from edgefleet_server.store import blobs, data_key, database, sample_files
from edgefleet_server.store.copying import copy_database
from edgefleet_server.store.timekeeper import Clock
from edgefleet_server.trust import renewal, repository
from edgefleet_server.vault import PLAIN, Vault

_INDEX = "backup.json"
_PRIVATE = re.compile(rf"(keys|{blobs.FOLDER}|{sample_files.FOLDER})/\w[\w.-]*")
_RESTORED = "The server was restored from a backup."


class _Index(msgspec.Struct):
    created: float
    format: int = FORMAT
    encrypted: bool = False  # The server was.


def back_up(
    folder: Path, out: Path, passphrase: str | None = None, *, unencrypted: bool = False
) -> None:
    """Writes a backup, which an encrypted server's own passphrase locks. It may be running."""
    vault = data_key.open_vault(folder, passphrase)
    saved = store_locations.settings_of(folder, vault)
    if passphrase is None and not unencrypted:
        raise NoPassphraseError(
            f"A backup holds the server's keys, so it needs a passphrase. {HOW_TO_GIVE}. With "
            "--unencrypted, whoever gets the file controls the fleet."
        )
    with (
        closing(Fleet(folder, saved, vault=vault)) as fleet,
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        replacing(out, private=True) as file,
        nullcontext(file) if unencrypted else locking(file, passphrase or "") as plain,
        zipfile.ZipFile(plain, "w") as archive,
    ):
        try:
            _pack(fleet, archive, Path(scratch))
        except DamagedError as error:
            raise DamagedError(
                f"{error} No backup was written. Delete that file, and publish its release again "
                "if it is a model's."
            ) from error
        if data_key.is_encrypted(folder) != vault.is_encrypted:
            raise EdgefleetError("The server was encrypted meanwhile. Make the backup again.")


def restore(
    backup: Path,
    folder: Path,
    signers: Sequence[Signer] = (),
    clock: Clock = time.time,
    *,
    passphrase: str | None = None,
    encrypted: bool | None = None,
) -> None:
    """Restores a backup into an empty folder, which then holds a whole server or stays empty.

    That server is encrypted, with the same passphrase, if the old one was or `encrypted` says so.
    """
    if folder.exists() and any(folder.iterdir()):
        raise EdgefleetError(f"{folder} is not empty. Restore into a new folder.")
    make_folder(folder, 0o700)
    store_locations.keep_private(folder)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch)
        with _opening(backup, passphrase) as archive:
            index = decode(archive.read(_INDEX), _Index, "backup")
            encrypted = index.encrypted if encrypted is None else encrypted
            vault = _new_vault(draft, passphrase) if encrypted else PLAIN
            _unpack(archive, draft, vault)
        with closing(Fleet(draft, settings.Settings(), clock, vault)) as fleet:
            fleet.open()
            store_locations.encrypt_old_secrets(fleet)
            erasing.forget_fileless(fleet)
            with fleet.write() as work:
                fleet.timekeeper.save(work.db)
                renewal.start_new_epoch(work, signers)
                restoring.adopt_what_runs(work, _RESTORED)
                audit.record(work, audit.SERVER, "restore", _RESTORED)
            with fleet.write() as work:
                repository.forget_old_keys(work)
        # The database goes last, because it is what marks the folder as a server's.
        files = sorted(
            filter(Path.is_file, draft.rglob("*")), key=lambda it: it.name == database.FILE
        )
        for path in files:
            move_durably(path, folder / path.relative_to(draft))
    store_locations.keep_private(folder)
    give_to_owner(folder)


def _pack(fleet: Fleet, archive: zipfile.ZipFile, scratch: Path) -> None:
    # A rotation may come between any two steps, but the snapshot's keys are in one reading.
    keys = fleet.keys.read_all()
    _snapshot(fleet, scratch)
    keys |= fleet.keys.read_all()
    # A restored server must not write to the stores of the one that was backed up.
    alone = replace(
        fleet.settings,
        database=settings.SQLITE,
        storage=settings.FOLDER,
        s3_endpoint="",
        replicas=False,
    )
    index = _Index(time.time(), encrypted=fleet.vault.is_encrypted)
    archive.writestr(_INDEX, msgspec.json.encode(index))
    archive.write(scratch / database.FILE, database.FILE)
    archive.writestr(settings.FILE, encode_readably(alone))
    for name, key in keys.items():
        archive.writestr(f"keys/{name}", key)
    if (fleet.folder / access.ADMIN_FILE).is_file():
        archive.write(fleet.folder / access.ADMIN_FILE, access.ADMIN_FILE)
    for sha256 in fleet.blobs.listing():
        _add(archive, f"{blobs.FOLDER}/{sha256}", partial(fleet.blobs.reading, sha256))
    for name in fleet.sample_files.names():
        with suppress(FileNotFoundError):  # It has just been erased.
            archive.writestr(sample_files.place_of(name), fleet.sample_files.read(name))
    for wheel in fleet.folder.glob(f"{wheels.FOLDER}/*.whl"):
        _add(archive, f"{wheels.FOLDER}/{wheel.name}", partial(io.FileIO, wheel))


def _add(
    archive: zipfile.ZipFile, name: str, reading: Callable[[], AbstractContextManager[IO[bytes]]]
) -> None:
    with (
        suppress(FileNotFoundError),  # It has just been swept or removed.
        reading() as file,
        archive.open(name, "w", force_zip64=True) as member,
    ):
        shutil.copyfileobj(file, member)


def _snapshot(fleet: Fleet, folder: Path) -> None:
    """Copies the database into a SQLite file, so that a backup opens with no other server."""
    if fleet.database.is_file:
        with closing(sqlite3.connect(fleet.folder / database.FILE)) as live:
            live.execute("VACUUM INTO ?", (str(folder / database.FILE),))
    else:
        with closing(database.Database(database.locate(folder))) as copy:
            copy_database(fleet.database, copy)


@contextmanager
def _opening(backup: Path, passphrase: str | None) -> Iterator[zipfile.ZipFile]:
    """Opens a backup, and explains any damage that is met within the block."""
    try:
        with backup.open("rb") as file:
            plain = unlocking(file, passphrase, backup) if is_locked(backup) else file
            try:
                with zipfile.ZipFile(plain) as archive:
                    yield archive
            except DecryptionError as error:
                raise DecryptionError(f"{backup} is not a whole backup. {error}") from error
    except (zipfile.BadZipFile, KeyError, EOFError, FileNotFoundError) as error:
        raise InputError(f"{backup} is not a whole backup: {error}") from error


def _new_vault(folder: Path, passphrase: str | None) -> Vault:
    if passphrase is None:
        raise NoPassphraseError(
            f"An encrypted server needs a passphrase. {HOW_TO_GIVE}, or restore it --unencrypted."
        )
    data_key.write(folder, key := data_key.DataKey(new_key()), passphrase)
    return Vault(key.key)


def _unpack(archive: zipfile.ZipFile, folder: Path, vault: Vault) -> None:
    if sum(it.file_size for it in archive.infolist()) > shutil.disk_usage(folder).free:
        raise EdgefleetError(f"There is not enough room in {folder.parent}.")
    archive.getinfo(database.FILE)
    for member in archive.infolist():
        if member.filename == settings.FILE:
            saved = decode(archive.read(member), settings.Settings, "backup")
            settings.save_settings(folder, saved, vault)
        elif private := _PRIVATE.fullmatch(member.filename):
            place = blobs.FOLDER if private[1] == blobs.FOLDER else member.filename
            make_folder((path := folder / member.filename).parent, 0o700)
            path.touch(0o600)
            with (
                archive.open(member) as file,
                path.open("wb") as out,
                vault.writing(out, place) as plain,
            ):
                shutil.copyfileobj(file, plain)
        else:
            Path(archive.extract(member, folder)).chmod(0o600)
