"""Takes in the samples that devices send, piece by piece.

Each device has at most one partial file, which outlasts the server. The reply gives the whole size
only once the sample is committed.
"""

import logging
import time
from pathlib import Path

from edgefleet_common.durable import make_folder
from edgefleet_common.errors import EdgefleetError, TooLargeError
from edgefleet_common.lock import taking_turns
from edgefleet_ota.errors import MalformedError, RejectedError
from edgefleet_ota.formats import FORMAT, digest_of
from edgefleet_ota.samples import MAX_SAMPLE_BYTES, SamplePiece, SampleReply, parse_sample
from edgefleet_ota.transfer.upload import Piece, Stored
from edgefleet_server.devices import inventory
from edgefleet_server.domain.timeline import DAY
from edgefleet_server.errors import ConflictError, StoreError
from edgefleet_server.fleet import Fleet
from edgefleet_server.rollouts import windows
from edgefleet_server.samples import keeping
from edgefleet_server.store import partial_files
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.samples import LastUpload

log = logging.getLogger(__name__)

# So many devices send at once. More would fill the broker's link, which statuses share.
MAX_SENDERS, SENDER_SECONDS = 64, 20
BUSY = "The server is busy with other devices' samples. These wait their turn."
LABEL_BYTES = 16_384  # An upload this small may be only a label, which needs no room.
MAX_REFUSAL = 200
_COLUMNS = (Device.hello, Device.labels, Device.revoked, Device.retiring, Device.approved)


class SampleIntake:
    """One thread's intake of pieces."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._senders: dict[str, float] = {}  # When each was last told to go on.

    def take(self, device: str, sent: SamplePiece) -> SampleReply:
        piece, now, day = sent.piece, time.monotonic(), int(self._fleet.clock() // DAY)
        others = self._senders = {
            it: at for it, at in self._senders.items() if it != device and at > now - SENDER_SECONDS
        }
        if not piece.data and len(others) >= MAX_SENDERS:
            return SampleReply(Stored(piece.ticket, 0, BUSY), day)
        size, refusal, send_data = 0, None, False
        try:
            size = _take(self._fleet, device, sent)
        except keeping.LostError:
            size, send_data = piece.size, True
        except StoreError as error:
            log.warning("%s", error)
            refusal = "The server cannot use its database or storage. See its log."
        except EdgefleetError as error:
            refusal = str(error)[:MAX_REFUSAL]
        except OSError as error:
            refusal = f"The server cannot use its disk: {error.strerror}."
        if not refusal and size < piece.size:
            self._senders[device] = now
        return SampleReply(Stored(piece.ticket, size, refusal), day, send_data)


def _take(fleet: Fleet, device: str, sent: SamplePiece) -> int:
    """Returns how many bytes the server has."""
    piece = sent.piece
    if max(sent.format, piece.format) > FORMAT:
        raise ConflictError("The server is too old for this agent's samples. Upgrade it.")
    if not piece.offset + len(piece.data) <= piece.size <= MAX_SAMPLE_BYTES or not piece.size:
        raise TooLargeError(f"A sample has from 1 byte to {MAX_SAMPLE_BYTES >> 20} MiB.")
    with fleet.read() as work:
        sender = keeping.require_sharing(next(inventory.load(work, [device], *_COLUMNS), None))
        if (last := work.db.get(LastUpload, device)) and last.sha256 == piece.sha256:
            return piece.size
        timezone = sender.labels.get(windows.TIMEZONE_LABEL, sent.timezone)
        if closed := windows.why_closed(sent.windows, timezone, work.now):
            raise ConflictError(closed.replace("a maintenance window", "its window to send"))
    part = fleet.sample_files.partial / device / f"{piece.sha256}.{sent.model}"
    if piece.size > LABEL_BYTES and not (piece.data and part.exists()):
        keeping.require_room(fleet, piece.size)
    keeping.require_disk(fleet, piece.size)
    with taking_turns(fleet.sample_files.partial / ".lock"):  # With other replicas.
        if (size := _append(fleet, part, piece)) < piece.size:
            return size
        whole = partial_files.read(fleet.vault, part)
        if digest_of(whole) != piece.sha256:  # A power cut can leave rubbish at its end.
            part.unlink()
            return 0
    done = LastUpload(device=device, sha256=piece.sha256)
    try:
        if (sample := parse_sample(whole)).model != sent.model:
            raise MalformedError("The sample is of another model than its pieces say.")
        keeping.keep(fleet, device, sample, sent.age, lambda work: work.db.merge(done))
    except (RejectedError, keeping.LostError):
        # After any other refusal the file stays, so that asking again costs the link nothing.
        part.unlink(missing_ok=True)
        raise
    part.unlink(missing_ok=True)
    return piece.size


def _append(fleet: Fleet, part: Path, piece: Piece) -> int:
    if not part.exists():
        if piece.offset or not piece.data:
            return 0
        make_folder(part.parent, 0o700)
        for other in part.parent.iterdir():
            other.unlink(missing_ok=True)
        part.touch(0o600)
    return partial_files.append(fleet.vault, part, piece.offset, piece.data)
