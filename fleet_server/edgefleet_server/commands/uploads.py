"""Takes in the files that devices send up, piece by piece, into `uploads/` of the server's folder.

A file is taken only while the command that asked for it waits. It is kept for an hour, and is in
no backup.
"""

import time
from contextlib import suppress
from pathlib import Path

import msgspec
import zstandard

from edgefleet_common.durable import make_folder, write_durably
from edgefleet_common.lock import taking_turns
from edgefleet_ota.commands import MAX_RESULT_BYTES, Action, LogLine
from edgefleet_ota.formats import digest_of
from edgefleet_ota.transfer.upload import Piece, Stored
from edgefleet_server.commands.queue import CommandState, state_of
from edgefleet_server.errors import ConflictError, UnknownError
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.store import partial_files
from edgefleet_server.store.tables.remote import DeviceCommand

FOLDER = "uploads"
KEPT_SECONDS = 3600
MAX_LOG_BYTES = 8 * MAX_RESULT_BYTES  # Once expanded.


def take(fleet: Fleet, work: Work, device: str, piece: Piece) -> Stored:
    command = work.db.get(DeviceCommand, (device, piece.ticket))
    if (
        not command
        or command.action == Action.RESTART
        or state_of(command, work.now) != CommandState.WAITING
    ):
        return Stored(piece.ticket, 0, "Nobody waits for it any more.")
    if not piece.offset + len(piece.data) <= piece.size <= MAX_RESULT_BYTES:
        return Stored(piece.ticket, 0, f"It is past the limit of {MAX_RESULT_BYTES >> 20} MiB.")
    whole = _path(fleet, command)
    try:
        make_folder(whole.parent, 0o700)
        with taking_turns(whole.parent / ".lock"):  # With other replicas.
            size = piece.size if whole.exists() else _append(fleet, whole, piece)
            return Stored(piece.ticket, size)
    except OSError as error:
        return Stored(piece.ticket, 0, f"It cannot use its disk: {error.strerror}.")


def has_result(fleet: Fleet, command: DeviceCommand) -> bool:
    return command.state == CommandState.DONE and _path(fleet, command).exists()


def result(fleet: Fleet, command: DeviceCommand) -> bytes:
    try:
        path = _path(fleet, command)
        return fleet.vault.decrypt(path.read_bytes(), f"{FOLDER}/{path.name}")
    except FileNotFoundError:
        raise UnknownError("That command has no file, or it is over an hour old.") from None


def log_lines(fleet: Fleet, command: DeviceCommand) -> list[LogLine]:
    try:
        with zstandard.ZstdDecompressor().stream_reader(result(fleet, command)) as reader:
            return msgspec.json.decode(reader.read(MAX_LOG_BYTES), type=list[LogLine])
    except (zstandard.ZstdError, msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise ConflictError("The device sent something that is not its log.") from error


def delete_old(fleet: Fleet) -> None:
    for path in fleet.folder.glob(f"{FOLDER}/*-*"):
        with suppress(FileNotFoundError):
            if abs(time.time() - path.stat().st_mtime) > KEPT_SECONDS:
                path.unlink()


def _append(fleet: Fleet, whole: Path, piece: Piece) -> int:
    """Returns how many bytes are stored. An agent that has restarted may send another file."""
    part = whole.with_suffix(f".{piece.sha256}")
    if not part.exists():
        for other in whole.parent.glob(f"{whole.name}.*"):
            other.unlink()
    if (size := partial_files.append(fleet.vault, part, piece.offset, piece.data)) < piece.size:
        return size
    data = partial_files.read(fleet.vault, part)
    if is_whole := digest_of(data) == piece.sha256:  # A power cut can leave rubbish at its end.
        write_durably(whole, fleet.vault.encrypt(data, f"{FOLDER}/{whole.name}"), private=True)
    part.unlink()
    return size if is_whole else 0


def _path(fleet: Fleet, command: DeviceCommand) -> Path:
    return fleet.folder / FOLDER / f"{command.device}-{command.number}"
