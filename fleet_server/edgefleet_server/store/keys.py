"""The private keys that this server holds, one file each, named by the id of its public half."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from cryptography.fernet import Fernet

from edgefleet_common.durable import make_folder, write_durably
from edgefleet_common.lock import taking_turns
from edgefleet_ota.trust.signing import Signer, new_signer, read_signer

SETTINGS_KEY = "settings.key"


class Keys:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._signers: dict[str, Signer] = {}
        make_folder(folder, 0o700)

    def holds(self, keyid: str) -> bool:
        return keyid.isalnum() and self._path(keyid).exists()

    def signer(self, keyid: str) -> Signer:
        if keyid not in self._signers:
            self._signers[keyid] = read_signer(self._path(keyid))
        return self._signers[keyid]

    def new_signer(self) -> Signer:
        signer = new_signer()
        self.save(signer.public_key.keyid, signer.private_bytes)
        return signer

    def save(self, keyid: str, pem: bytes) -> None:
        write_durably(self._path(keyid), pem, private=True)

    def read(self, keyid: str) -> bytes:
        return self._path(keyid).read_bytes()

    @cached_property
    def for_settings(self) -> bytes:
        """The key to the passwords in devices' settings, so that the database alone shows none."""
        with taking_turns(self.folder / ".lock"):
            if not (path := self.folder / SETTINGS_KEY).exists():
                write_durably(path, Fernet.generate_key(), private=True)
            return path.read_bytes()

    def keep_only(self, keyids: Collection[str]) -> None:
        self._signers = {}
        for path in self.folder.glob("*.pem"):
            if path.stem not in keyids:
                path.unlink()

    def _path(self, keyid: str) -> Path:
        return self.folder / f"{keyid}.pem"
