"""The commands that work on the server's folder: `backup`, `restore`, `move` and `passphrase`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from edgefleet.cli import passphrases
from edgefleet.cli.console import JsonFlag, YesFlag, emit, say, size
from edgefleet.cli.options import (
    DEFAULT_DATA,
    DatabaseUrl,
    DataFolder,
    KeyFiles,
    NewPassphraseFile,
    PassphraseFile,
    S3Endpoint,
    StorageUrl,
)
from edgefleet_common.passphrases import is_locked

app = typer.Typer()


@app.command()
def backup(
    out: Annotated[Path, typer.Option("--out", "-o", help="The file to write.")],
    data: DataFolder = DEFAULT_DATA,
    passphrase_file: PassphraseFile = None,
    unencrypted: Annotated[
        bool, typer.Option("--unencrypted", help="Leave the keys and all else in it readable.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Copy a server, running or not, into one file that a passphrase locks."""
    from edgefleet_server.maintenance.backup import back_up

    passphrase = passphrases.for_server(data, passphrase_file)
    if not (passphrase or unencrypted) and data.is_dir():
        passphrase = passphrases.ask("A passphrase for the backup", twice=True)
    back_up(data, out, passphrase, unencrypted=unencrypted)
    written = out.stat().st_size
    note = f"Wrote {out} ({size(written)}). " + (
        "Anyone can read the server's keys and samples in it, so keep it safe."
        if unencrypted
        else "It cannot be restored without the passphrase."
    )
    document = {"file": str(out), "bytes": written, "encrypted": not unencrypted}
    emit(document, as_json, lambda: say(note))


@app.command()
def restore(
    file: Annotated[Path, typer.Argument(help="From `edgefleet backup`.")],
    data: DataFolder = DEFAULT_DATA,
    passphrase_file: PassphraseFile = None,
    encrypted: Annotated[
        bool | None,
        typer.Option("--encrypted/--unencrypted", help="The new server. Default: as the old was."),
    ] = None,
    keys: KeyFiles = None,
    key_passphrase_file: Annotated[
        Path | None, typer.Option(help="For --key, if another passphrase locks that.")
    ] = None,
    as_json: JsonFlag = False,
    _yes: YesFlag = False,
) -> None:
    """Make a server's folder from a backup. Devices keep what they run."""
    from edgefleet_ota.trust.key_files import read_signer
    from edgefleet_server.maintenance import backup
    from edgefleet_server.store.data_key import is_encrypted

    passphrase = passphrases.given(passphrase_file)
    # Without a file of its own, the key's is that one, which a pipe would not give twice.
    of_keys = None if key_passphrase_file else passphrase
    of_keys = of_keys or passphrases.for_keys(keys, key_passphrase_file)
    signers = [read_signer(path, of_keys) for path in keys or ()]
    if not passphrase and is_locked(file):
        passphrase = passphrases.ask(f"Passphrase of {file}")
    elif not passphrase and encrypted:
        passphrase = passphrases.ask("A passphrase to encrypt the new server", twice=True)
    backup.restore(file, data, signers, passphrase=passphrase, encrypted=encrypted)
    how = "encrypted with the same passphrase" if is_encrypted(data) else "which is not encrypted"
    note = (
        f"Restored into {data}, {how}. "
        f"Start it with `edgefleet server --data {shlex.quote(str(data))}`, "
        "then repeat any revocation, withdrawal or erasure of samples made since the backup."
    )
    emit({"data": str(data), "encrypted": is_encrypted(data)}, as_json, lambda: say(note))


@app.command()
def move(
    data: DataFolder = DEFAULT_DATA,
    database: DatabaseUrl = None,
    storage: StorageUrl = None,
    s3_endpoint: S3Endpoint = None,
    passphrase_file: PassphraseFile = None,
    as_json: JsonFlag = False,
    _yes: YesFlag = False,
) -> None:
    """Copy a stopped server's database or files to another place, which it then uses."""
    from edgefleet_server.maintenance import store_locations
    from edgefleet_server.store.database import locate, name_of

    passphrase = passphrases.for_server(data, passphrase_file)
    settings = store_locations.move(
        data, passphrase, database=database, storage=storage, s3_endpoint=s3_endpoint
    )
    places = {"database": name_of(locate(data, settings.database)), "storage": settings.storage}
    note = (
        f"The database is now {places['database']}, and the storage {places['storage']}. "
        "Samples that were in this folder have left it, and nothing else was erased. "
        f"Start it with `edgefleet server --data {shlex.quote(str(data))}`."
    )
    emit(places, as_json, lambda: say(note))


@app.command("passphrase")
def set_passphrase(
    data: DataFolder = DEFAULT_DATA,
    passphrase_file: PassphraseFile = None,
    new_passphrase_file: NewPassphraseFile = None,
    as_json: JsonFlag = False,
) -> None:
    """Change a server's passphrase, or encrypt a stopped server that has none."""
    from edgefleet_server.maintenance import encrypting
    from edgefleet_server.store.data_key import is_encrypted

    given, is_change = passphrases.for_server(data, passphrase_file), is_encrypted(data)
    new = passphrases.new(new_passphrase_file, None if is_change else given)
    encrypting.set_passphrase(data, given, new)
    note = (
        "Changed the passphrase. The next start needs it. Earlier backups keep the old one."
        if is_change
        else "Encrypted the server. From now on it starts only with the passphrase."
    )
    emit({"data": str(data), "encrypted": True}, as_json, lambda: say(note))
