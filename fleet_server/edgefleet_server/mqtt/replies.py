"""Takes many devices' messages in one transaction, and replies once that is on the disk."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from edgefleet_ota.errors import RejectedError
from edgefleet_ota.formats import decode
from edgefleet_ota.messages import Goodbye, Status
from edgefleet_ota.samples import parse_sample_piece
from edgefleet_ota.telemetry import Batch, Receipt
from edgefleet_ota.topics import Channel
from edgefleet_ota.transfer.upload import parse_piece
from edgefleet_server.commands import uploads
from edgefleet_server.devices import inventory
from edgefleet_server.errors import StoreError
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.intake import statuses, telemetry
from edgefleet_server.intake.samples import SampleIntake
from edgefleet_server.mqtt.message_queue import Message
from edgefleet_server.store.bulk import slices

log = logging.getLogger(__name__)

Documents = list[tuple[str, Any]]
Reply = tuple[str, Channel, object]

_KINDS: dict[Channel, Any] = {
    Channel.STATUS: Status,
    Channel.GOODBYE: Goodbye,
    Channel.TELEMETRY: Batch,
}


def to_statuses(fleet: Fleet, messages: list[Message]) -> list[Reply]:
    return _transact(fleet, _handle_statuses, _decoded(messages))


def to_telemetry(fleet: Fleet, messages: list[Message]) -> list[Reply]:
    return _transact(fleet, _handle_telemetry, _decoded(messages))


def to_uploads(fleet: Fleet, messages: list[Message]) -> list[Reply]:
    told: list[Reply] = []
    with fleet.read() as work:
        for device, _, payload in messages:
            with suppress(RejectedError):
                stored = uploads.take(fleet, work, device, parse_piece(payload))
                told.append((device, Channel.STORED, stored))
    return told


def to_sample(intake: SampleIntake, message: Message) -> list[Reply]:
    try:
        reply = intake.take(message.device, parse_sample_piece(message.payload))
    except RejectedError as error:
        log.debug("Ignored a message from %s: %s", message.device, error)
        return []
    except Exception:  # So that it costs the other devices nothing.
        log.exception("Could not take a sample from %s.", message.device)
        return []
    return [(message.device, Channel.SAMPLE_STORED, reply)] if reply else []


def news(fleet: Fleet, devices: Iterable[str]) -> Iterator[Reply]:
    """Yields what devices should have, for those that are online.

    The others ask on their return.
    """
    for some in slices(devices):
        with fleet.read() as work:
            told = [
                (device.id, Channel.DESIRED, statuses.desired(work, device))
                for device in inventory.load(work, some, *statuses.COLUMNS)
                if inventory.is_online(device, work.now)
            ]
        yield from told


def _decoded(messages: list[Message]) -> Documents:
    documents: Documents = []
    for device, channel, payload in messages:
        try:
            documents.append((device, decode(payload, _KINDS[channel], "message")))
        except RejectedError as error:
            log.debug("Ignored a message from %s: %s", device, error)
    return documents


def _transact(
    fleet: Fleet, handle: Callable[[Work, Documents], list[Reply]], documents: Documents
) -> list[Reply]:
    """Handles messages in one transaction.

    After a failure each half is tried apart, so one device's message cannot cost another's.
    """
    if not documents:
        return []
    try:
        with fleet.write(devices={device for device, _ in documents}) as work:
            return handle(work, documents)
    except StoreError:
        raise
    except Exception:
        if not (half := len(documents) // 2):
            log.exception("Could not take a message from %s.", documents[0][0])
            return []
    return _transact(fleet, handle, documents[:half]) + _transact(fleet, handle, documents[half:])


def _handle_statuses(work: Work, documents: Documents) -> list[Reply]:
    greeting = any(isinstance(it, Status) and it.hello for _, it in documents)
    senders, columns = {sender for sender, _ in documents}, () if greeting else statuses.COLUMNS
    devices = {it.id: it for it in inventory.load(work, senders, *columns)}
    replies: list[Reply] = []
    for sender, document in documents:
        if isinstance(document, Goodbye):
            if sender in devices:
                statuses.handle_goodbye(work, devices[sender], document)
        elif desired := statuses.handle_status(work, sender, document):
            replies.append((sender, Channel.DESIRED, desired))
            work.to_notify.discard(sender)
    return replies


def _handle_telemetry(work: Work, documents: Documents) -> list[Reply]:
    senders = inventory.load(work, {sender for sender, _ in documents}, *telemetry.COLUMNS)
    devices = {it.id: it for it in senders if not it.revoked}
    batches = [(devices[it], batch) for it, batch in documents if it in devices and batch.records]
    telemetry.store(work, batches)
    return [(it.id, Channel.RECEIPT, Receipt(batch.records[-1].id)) for it, batch in batches]
