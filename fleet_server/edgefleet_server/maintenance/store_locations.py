"""Keeps a fleet's keys, database and files together, and moves the last two.

A server that was pointed at the wrong database would create a new fleet and forget the old keys.
One that was pointed at another's bucket would delete its files. Both are refused.
"""

import logging
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from sqlmodel import select

from edgefleet_common.durable import move_durably
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_common.lock import owning
from edgefleet_common.private import close_to_others, give_to_owner
from edgefleet_ota.formats import digest_of
from edgefleet_server.alerting import webhooks
from edgefleet_server.fleet import Fleet, Work, open_blobs, open_sample_files
from edgefleet_server.settings import FOLDER, SQLITE, Settings, load_settings, save_settings
from edgefleet_server.store import data_key
from edgefleet_server.store.blobs import Blobs
from edgefleet_server.store.bucket_blobs import BucketBlobs
from edgefleet_server.store.copying import copy_database
from edgefleet_server.store.database import FILE, Database, locate
from edgefleet_server.store.tables.registry import Delta, ModelFile
from edgefleet_server.store.tables.samples import StoredSample
from edgefleet_server.trust import repository
from edgefleet_server.trust.tls_files import TlsFiles
from edgefleet_server.vault import Vault

log = logging.getLogger(__name__)

LEFT_BEHIND = f"{FILE}.moved"
STARTING_FILE = ".starting"
_LOCKS = (STARTING_FILE, ".sweeping", ".enforcing")
_OWN = (
    f"{FILE}*",
    "server.json",
    "admin-token",
    "keys",
    "tls",
    "files",
    "samples",
    "uploads",
    "broker",
    "wheels",
    *_LOCKS,
)
_USE_MOVE = "To change where a fleet is kept, use `edgefleet move`."


def keep_private(folder: Path) -> None:
    """Closes the server's folder to other users, however it was made."""
    if exposed := close_to_others(folder, _OWN):
        log.warning(
            "Other users can read %s, and its mode cannot be changed.", ", ".join(map(str, exposed))
        )


def open_or_create(fleet: Fleet, saved: Settings, settings: Settings) -> None:
    """Creates the fleet, or checks that the database and the storage are its own."""
    if saved.database != settings.database and SQLITE in (saved.database, settings.database):
        _refuse_if_fleet_exists(fleet, _USE_MOVE)
    fleet.open()
    with fleet.write() as work:
        if repository.stored(work, "root") is None:
            _refuse_if_fleet_exists(fleet, f"{fleet.database.name} is empty. Restore a backup.")
            _owner_is(fleet.blobs, None)
            repository.create(work, settings.endpoints)
        elif not repository.holds(work, "assignment"):
            raise EdgefleetError(
                f"{fleet.database.name} holds a fleet whose keys are not in {fleet.folder}."
            )
    with fleet.read() as work:
        name, has_files = _name_of(work), bool(_needed_files(work))
        has_files |= work.db.exec(select(StoredSample.number).limit(1)).first() is not None
    if has_files and saved.storage != settings.storage:
        raise EdgefleetError(f"The fleet's storage is {saved.storage}. {_USE_MOVE}")
    if isinstance(fleet.blobs, BucketBlobs) and not _owner_is(fleet.blobs, name):
        if has_files:
            raise EdgefleetError(f"The fleet's files are not in {settings.storage}. {_USE_MOVE}")
        fleet.blobs.claim(name)
    encrypt_old_secrets(fleet)


def encrypt_old_secrets(fleet: Fleet) -> None:
    with fleet.write() as work:
        had_some = webhooks.encrypt_old(work)
    if had_some:
        fleet.database.empty_log(tries=10)


def move(folder: Path, passphrase: str | None = None, **changes: Any) -> Settings:
    """Moves a stopped server's database or files.

    Each store is copied whole before it is used. Only the samples in the folder are then erased,
    because a later deletion would not reach them there.
    """
    vault = data_key.open_vault(folder, passphrase)
    saved = settings_of(folder, vault)
    alone = {"replicas": False} if changes.get("database") == SQLITE else {}
    settings = load_settings(folder, changes | alone, vault)
    if settings == saved:
        raise InputError("The fleet is there already. Give a new --database or --storage.")
    with owning(folder, "server"), closing(Fleet(folder, saved, vault=vault)) as fleet:
        fleet.database.migrate()
        if (settings.storage, settings.s3_endpoint) != (saved.storage, saved.s3_endpoint):
            with closing(open_blobs(folder, settings, vault)) as target:
                _copy_files(fleet, target)
            _copy_samples(fleet, settings)
        if settings.database != saved.database:
            _copy_rows(fleet, settings.database)
        save_settings(folder, settings, vault)
        if saved.storage == FOLDER != settings.storage:
            fleet.sample_files.drop(*fleet.sample_files.names())
        if saved.database == SQLITE != settings.database:
            fleet.database.close()  # Which folds its log into the file.
            move_durably(folder / FILE, folder / LEFT_BEHIND)
    give_to_owner(folder)
    return settings


def settings_of(folder: Path, vault: Vault) -> Settings:
    settings = load_settings(folder, {}, vault)
    if settings.database == SQLITE and not (folder / FILE).is_file():
        raise no_server_in(folder)
    return settings


def no_server_in(folder: Path) -> InputError:
    return InputError(f"{folder} holds no server. Give the folder that `--data` names.")


def _refuse_if_fleet_exists(fleet: Fleet, advice: str) -> None:
    if TlsFiles.of(fleet.folder).authority.exists():
        raise EdgefleetError(f"{fleet.folder} has a fleet already. {advice}")


def _owner_is(blobs: Blobs, name: str | None) -> bool:
    """Whether this fleet has claimed the bucket. Raises an error if another has."""
    if not isinstance(blobs, BucketBlobs) or (owner := blobs.owner) is None:
        return False
    if owner != name:
        raise EdgefleetError(f"{blobs.bucket.address} is another fleet's. Give a new prefix.")
    return True


def _name_of(work: Work) -> str:
    return digest_of(repository.roots_from(work, 1)[0].encode())


def _needed_files(work: Work) -> set[str]:
    return {*work.db.exec(select(ModelFile.sha256)), *work.db.exec(select(Delta.sha256))}


def _copy_files(fleet: Fleet, target: Blobs) -> None:
    with fleet.read() as work:
        name, needed = _name_of(work), _needed_files(work)
    _owner_is(target, name)
    for sha256 in sorted(needed.intersection(fleet.blobs.listing())):
        if not target.is_intact(sha256):
            with fleet.blobs.reading(sha256) as file, target.draft_of(file) as draft:
                if not target.keep(draft, sha256):
                    raise EdgefleetError(f"{sha256} is damaged. Publish its release again.")
    if isinstance(target, BucketBlobs):
        target.claim(name)


def _copy_samples(fleet: Fleet, settings: Settings) -> None:
    with closing(open_sample_files(fleet.folder, settings, fleet.vault)) as target:
        target.create()
        for name in list(fleet.sample_files.names()):
            target.write(name, fleet.sample_files.read(name))


def _copy_rows(fleet: Fleet, setting: str) -> None:
    with tempfile.TemporaryDirectory(dir=fleet.folder) as scratch:
        with closing(Database(locate(Path(scratch), setting))) as target:
            copy_database(fleet.database, target)
        if setting == SQLITE:
            move_durably(Path(scratch, FILE), fleet.folder / FILE)
