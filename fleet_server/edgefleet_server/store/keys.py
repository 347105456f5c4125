"""The private keys that this server holds, one file each, named by the id of its public half."""

from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from cryptography.fernet import Fernet

from edgefleet_common.durable import make_folder, write_durably
from edgefleet_common.lock import taking_turns
from edgefleet_ota.trust.signing import Signer, new_signer, parse_signer
from edgefleet_server.errors import DamagedError
from edgefleet_server.vault import Vault

SETTINGS_KEY, DATABASE_KEY = "settings.key", "database.key"


def wrong_database_key(what: str) -> DamagedError:
    return DamagedError(
        f"keys/{DATABASE_KEY} does not open {what}. Put that file back, or restore a backup."
    )


class Keys:
    def __init__(self, folder: Path, vault: Vault) -> None:
        self.folder, self._vault = folder, vault
        self._signers: dict[str, Signer] = {}
        make_folder(folder, 0o700)

    def holds(self, keyid: str) -> bool:
        return keyid.isalnum() and self._path(keyid).exists()

    def signer(self, keyid: str) -> Signer:
        if keyid not in self._signers:
            self._signers[keyid] = parse_signer(self.read(keyid), self._path(keyid))
        return self._signers[keyid]

    def new_signer(self) -> Signer:
        signer = new_signer()
        self.save(signer.public_key.keyid, signer.private_bytes)
        return signer

    def save(self, keyid: str, pem: bytes) -> None:
        self._write_file(self._path(keyid).name, pem)

    def read(self, keyid: str) -> bytes:
        return self._read_file(self._path(keyid).name)

    @cached_property
    def for_settings(self) -> bytes:
        """The key to the passwords in devices' settings, so that the database alone shows none."""
        return self._read_or_make(SETTINGS_KEY)

    @cached_property
    def for_database(self) -> bytes:
        """Likewise, the key to webhooks and to what is known of samples."""
        return self._read_or_make(DATABASE_KEY)

    def read_all(self) -> dict[str, bytes]:
        """Returns every key, by the name of its file."""
        keys = {}
        for name in (*(it.name for it in self.folder.glob("*.pem")), SETTINGS_KEY, DATABASE_KEY):
            with suppress(FileNotFoundError):
                keys[name] = self._read_file(name)
        return keys

    def keep_only(self, keyids: Collection[str]) -> None:
        self._signers = {}
        for path in self.folder.glob("*.pem"):
            if path.stem not in keyids:
                path.unlink()

    def _read_file(self, name: str) -> bytes:
        with self._vault.opening(self.folder / name, f"keys/{name}") as file:
            return file.read()

    def _write_file(self, name: str, key: bytes) -> None:
        write_durably(self.folder / name, self._vault.encrypt(key, f"keys/{name}"), private=True)

    def _read_or_make(self, name: str) -> bytes:
        with taking_turns(self.folder / ".lock"):
            if not (self.folder / name).exists():
                self._write_file(name, Fernet.generate_key())
            return self._read_file(name)

    def _path(self, keyid: str) -> Path:
        return self.folder / f"{keyid}.pem"
