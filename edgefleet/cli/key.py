"""`edgefleet key`."""

from pathlib import Path
from typing import Annotated

import typer

from edgefleet.cli import passphrases
from edgefleet.cli.console import JsonFlag, YesFlag, confirm, emit, local_time, print_table, say
from edgefleet.cli.login import connect
from edgefleet.cli.options import KeyFiles, NewPassphraseFile, PassphraseFile

app = typer.Typer(no_args_is_help=True, help="See, rotate, renew and lock the fleet's keys.")

_ROLES = "root, release, snapshot, timestamp, assignment or ca."
_UNLIKE_BACKUPS = "Devices will no longer accept a server restored from an earlier backup."


@app.command("list")
def list_keys(as_json: JsonFlag = False) -> None:
    """List each role's key, where it is kept, and when its signature expires."""
    keys = connect().list_keys()
    rows = [
        (
            it["role"],
            it["keyid"][:12],
            "on the server" if it["on_server"] else "off the server",
            local_time(it["expires"]),
        )
        for it in keys
    ]
    emit(keys, as_json, lambda: print_table(("Role", "Key", "Kept", "Signed until"), rows))


@app.command()
def rotate(
    role: Annotated[str, typer.Argument(help=_ROLES)],
    keys: KeyFiles = None,
    passphrase_file: PassphraseFile = None,
    out: Annotated[
        Path | None, typer.Option(help="Write the new root or release key here, off the server.")
    ] = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Replace a key. Devices follow by themselves, however long they have been away."""
    final = role.lower() in ("root", "ca")
    place = f"only in {out}" if out else "on the server"
    confirm(f"The new {role} key is kept {place}. {_UNLIKE_BACKUPS * final}".strip(), yes)
    passphrase = passphrases.for_keys(keys, passphrase_file)
    if out and not passphrase:
        passphrase = passphrases.given(passphrase_file)
    key = connect().rotate_key(role, keys=keys or (), out=out, passphrase=passphrase)
    note = f"The {key['role']} key is now {key['keyid'][:12]}, kept {place}."
    if out:
        note += " The passphrase locks it." if passphrase else " `edgefleet key lock` can lock it."
    emit(key, as_json, lambda: say(note + " Make a new backup now." * final))


@app.command()
def renew(
    role: Annotated[str, typer.Argument(help="root or release.")],
    keys: KeyFiles = None,
    passphrase_file: PassphraseFile = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Sign again with a key that is kept off the server. The server renews the others itself."""
    client = connect()
    if role.lower() == "root":
        told = client.endpoints()
        confirm(f"Devices will use {', '.join([*told['brokers'], told['enrolment']])}.", yes)
    passphrase = passphrases.for_keys(keys, passphrase_file)
    key = client.renew_key(role, keys=keys or (), passphrase=passphrase)
    emit(key, as_json, lambda: say(f"Signed until {local_time(key['expires'])}."))


@app.command()
def lock(
    file: Annotated[Path, typer.Argument(help="A key that is kept off the server.")],
    passphrase_file: PassphraseFile = None,
    new_passphrase_file: NewPassphraseFile = None,
    as_json: JsonFlag = False,
) -> None:
    """Lock a key file with a passphrase, or change the one that locks it."""
    from edgefleet_ota.trust.key_files import read_signer, write_signer

    signer = read_signer(file, old := passphrases.for_keys([file], passphrase_file))
    new = passphrases.new(new_passphrase_file, None if old else passphrases.given(passphrase_file))
    write_signer(file.resolve(), signer, new)
    note = f"Locked {file}. Copies that were made before stay as they were."
    emit({"file": str(file)}, as_json, lambda: say(note))
