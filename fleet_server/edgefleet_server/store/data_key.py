"""The file that holds an encrypted server's data key, locked with the passphrase.

A new passphrase therefore rewrites this file alone.
"""

from pathlib import Path

import msgspec

from edgefleet_common import passphrases
from edgefleet_common.durable import make_folder, overwriting_old, write_durably
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.formats import FORMAT, decode
from edgefleet_server.vault import PLAIN, Vault

FILE = "keys/data.key"


class DataKey(msgspec.Struct, frozen=True):
    key: bytes
    is_converting: bool = False  # Some files may still be plain.
    format: int = FORMAT


def is_encrypted(folder: Path) -> bool:
    return (folder / FILE).exists()


def is_new(folder: Path) -> bool:
    return not any(folder.glob("keys/*.pem")) and not any(folder.glob("tls/*.pem"))


def read(folder: Path, passphrase: str | None) -> DataKey | None:
    """Returns None for a server that is not encrypted."""
    if not is_encrypted(folder):
        if any(map(passphrases.is_locked, folder.glob("keys/*.pem"))):
            raise EdgefleetError(
                f"The server is encrypted, but {folder / FILE} is missing. Put it back, or "
                "restore a backup."
            )
        return None
    if passphrase is None:
        raise passphrases.NoPassphraseError(
            f"The server in {folder} is encrypted. {passphrases.HOW_TO_GIVE}."
        )
    data = passphrases.unlock((folder / FILE).read_bytes(), passphrase, folder / FILE)
    return decode(data, DataKey, "data key")


def write(folder: Path, key: DataKey, passphrase: str) -> None:
    locked = passphrases.lock(msgspec.json.encode(key), passphrase)
    make_folder((path := folder / FILE).parent, 0o700)
    with overwriting_old(path):
        write_durably(path, locked, private=True)


def open_vault(folder: Path, passphrase: str | None) -> Vault:
    """Returns a server's vault as it is. A plain server needs no passphrase, and ignores one."""
    if (found := read(folder, passphrase)) is None:
        return PLAIN
    if found.is_converting:
        raise EdgefleetError(
            f"The server in {folder} is only partly encrypted. Start it, and it will finish."
        )
    return Vault(found.key)
