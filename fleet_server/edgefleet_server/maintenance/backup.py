"""Backs up a server into one file, and restores it: database, keys, files, samples and wheels."""

import io
import shutil
import sqlite3
import tempfile
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from pathlib import Path
from typing import IO

import msgspec
from msgspec.structs import replace

from edgefleet_common.durable import make_folder, move_durably, replacing
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_common.private import give_to_owner
from edgefleet_ota.formats import FORMAT, decode, encode_readably
from edgefleet_ota.trust.signing import Signer
from edgefleet_server import settings
from edgefleet_server.fleet import Fleet
from edgefleet_server.governance import access, audit
from edgefleet_server.installer import wheels
from edgefleet_server.maintenance import store_locations
from edgefleet_server.rollouts import restoring
from edgefleet_server.samples import erasing
from edgefleet_server.store import database, sample_files
from edgefleet_server.store.copying import copy_database
from edgefleet_server.store.keys import SETTINGS_KEY
from edgefleet_server.store.timekeeper import Clock
from edgefleet_server.trust import renewal, repository

_INDEX = "backup.json"
_RESTORED = "The server was restored from a backup."


class _Index(msgspec.Struct):
    created: float
    format: int = FORMAT


def back_up(folder: Path, out: Path) -> None:
    """Writes a backup. It is safe while the server runs."""
    saved = store_locations.settings_of(folder)
    with closing(Fleet(folder, saved)) as fleet, tempfile.TemporaryDirectory(dir=folder) as scratch:
        # A rotation may come between any two steps, but the snapshot's keys are in one reading.
        keys = _read_keys(folder)
        _snapshot(fleet, Path(scratch))
        keys |= _read_keys(folder)
        # A restored server must not write to the stores of the one that was backed up.
        alone = replace(
            saved, database=settings.SQLITE, storage=settings.FOLDER, s3_endpoint="", replicas=False
        )
        with replacing(out, private=True) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_INDEX, msgspec.json.encode(_Index(time.time())))
            archive.write(Path(scratch, database.FILE), database.FILE)
            archive.writestr(settings.FILE, encode_readably(alone))
            for name, key in keys.items():
                archive.writestr(f"keys/{name}", key)
            if (folder / access.ADMIN_FILE).is_file():
                archive.write(folder / access.ADMIN_FILE, access.ADMIN_FILE)
            for sha256 in fleet.blobs.listing():
                _add(archive, f"files/{sha256}", partial(fleet.blobs.reading, sha256))
            for name in fleet.sample_files.names():
                reading = partial(fleet.sample_files.reading, name)
                _add(archive, f"{sample_files.FOLDER}/{name}", reading)
            for wheel in folder.glob(f"{wheels.FOLDER}/*.whl"):
                _add(archive, f"{wheels.FOLDER}/{wheel.name}", partial(io.FileIO, wheel))


def restore(
    backup: Path, folder: Path, signers: Sequence[Signer] = (), clock: Clock = time.time
) -> None:
    """Restores a backup into an empty folder, which then holds a whole server or stays empty."""
    if folder.exists() and any(folder.iterdir()):
        raise EdgefleetError(f"{folder} is not empty. Restore into a new folder.")
    make_folder(folder, 0o700)
    store_locations.keep_private(folder)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch)
        _unpack(backup, draft)
        with closing(Fleet(draft, settings.Settings(), clock)) as fleet:
            fleet.open()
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


def _read_keys(folder: Path) -> dict[str, bytes]:
    paths = (*folder.glob("keys/*.pem"), *folder.glob(f"keys/{SETTINGS_KEY}"))
    return {path.name: path.read_bytes() for path in paths}


def _unpack(backup: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(backup) as archive:
            decode(archive.read(_INDEX), _Index, "backup")
            if sum(it.file_size for it in archive.infolist()) > shutil.disk_usage(folder).free:
                raise EdgefleetError(f"There is not enough room in {folder.parent}.")
            archive.getinfo(database.FILE)
            for member in archive.infolist():
                Path(archive.extract(member, folder)).chmod(0o600)
    except (zipfile.BadZipFile, KeyError, EOFError, FileNotFoundError) as error:
        raise InputError(f"{backup} is not a whole backup: {error}") from error
