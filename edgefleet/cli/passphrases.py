"""Finds the passphrase: in a file, the environment or a systemd credential, or by asking."""

import ctypes
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from edgefleet.cli.console import ask_secret
from edgefleet_common.passphrases import VARIABLE, NoPassphraseError, cleaned, read_passphrase

CREDENTIAL = "edgefleet-passphrase"

_from_environment: str | None = None


def take_from_environment() -> None:
    """Keeps the variable from every child process, and from `ps e`."""
    global _from_environment
    if (text := os.environ.get(VARIABLE)) is not None:
        # The kernel shows the memory that the process began with, which unsetting leaves as it is.
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_void_p
        if address := getenv(VARIABLE.encode()):
            ctypes.memset(address, ord("*"), len(ctypes.string_at(address)))
        del os.environ[VARIABLE]
    _from_environment = text


def given(file: Path | None) -> str | None:
    if file:
        return read_passphrase(file)
    if _from_environment is not None:
        return cleaned(_from_environment, VARIABLE)
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    return read_passphrase(it) if folder and (it := Path(folder, CREDENTIAL)).exists() else None


def ask(what: str, *, twice: bool = False) -> str | None:
    """Asks a person at a terminal. Elsewhere it returns None."""
    return cleaned(ask_secret(what, twice=twice)) if sys.stdin.isatty() else None


def for_server(data: Path, file: Path | None) -> str | None:
    """The passphrase that was given, which is asked for only if the server is encrypted."""
    from edgefleet_server.store.data_key import is_encrypted

    return given(file) or (ask(f"Passphrase of {data}") if is_encrypted(data) else None)


def for_keys(keys: Sequence[Path] | None, file: Path | None) -> str | None:
    """The passphrase of key files. It is not looked for unless one of them is locked."""
    from edgefleet_ota.trust.key_files import needs_passphrase

    locked = [str(it) for it in keys or () if needs_passphrase(it)]
    return (given(file) or ask(f"Passphrase of {' and '.join(locked)}")) if locked else None


def new(file: Path | None, default: str | None) -> str:
    """The passphrase that is to be set."""
    passphrase = read_passphrase(file) if file else default or ask("New passphrase", twice=True)
    if passphrase is None:
        raise NoPassphraseError("Give the new passphrase with --new-passphrase-file.")
    return passphrase
