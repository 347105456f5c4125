"""The files of root and release keys that are kept off the server, plain or locked."""

from pathlib import Path

from edgefleet_common import passphrases
from edgefleet_common.durable import overwriting_old, write_durably
from edgefleet_common.encryption import is_encrypted
from edgefleet_common.errors import InputError
from edgefleet_ota.trust.signing import Signer, parse_signer

MAX_BYTES = 2**16


def needs_passphrase(path: Path) -> bool:
    return path.is_file() and passphrases.is_locked(path)  # A pipe can be read only once.


def read_signer(path: Path, passphrase: str | None = None) -> Signer:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read a private key from {path}: {error.strerror}.") from error
    pem = passphrases.unlock(data, passphrase, path) if is_encrypted(data) else data
    return parse_signer(pem, path)


def write_signer(path: Path, signer: Signer, passphrase: str | None) -> None:
    pem = signer.private_bytes
    data = pem if passphrase is None else passphrases.lock(pem, passphrase)
    with overwriting_old(path):
        write_durably(path, data, private=True)
