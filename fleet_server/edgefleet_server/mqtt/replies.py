"""Takes many devices' messages in one transaction, and replies once that is on the disk."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from edgefleet_ota.errors import RejectedError
from edgefleet_ota.formats import decode
from edgefleet_ota.messages import Goodbye, Status
from edgefleet_ota.telemetry import Batch, Receipt
from edgefleet_ota.topics import Channel
from edgefleet_server.devices import inventory
from edgefleet_server.errors import StoreError
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.intake import statuses, telemetry
from edgefleet_server.mqtt.lane import Message
from edgefleet_server.store.bulk import slices

log = logging.getLogger(__name__)

Said = list[tuple[str, Any]]
Reply = tuple[str, Channel, object]

_KINDS: dict[Channel, Any] = {
    Channel.STATUS: Status,
    Channel.GOODBYE: Goodbye,
    Channel.TELEMETRY: Batch,
}


def to_statuses(fleet: Fleet, messages: list[Message]) -> list[Reply]:
    return _transact(fleet, _hear_statuses, _decoded(messages))


def to_telemetry(fleet: Fleet, messages: list[Message]) -> list[Reply]:
    return _transact(fleet, _hear_telemetry, _decoded(messages))


def news(fleet: Fleet, devices: Iterable[str]) -> Iterator[Reply]:
    """For those that are online. The others ask when they come back."""
    for some in slices(devices):
        with fleet.read() as work:
            told = [
                (device.id, Channel.DESIRED, statuses.desired(work, device))
                for device in inventory.load(work, some, *statuses.COLUMNS)
                if inventory.is_online(device, work.now)
            ]
        yield from told


def _decoded(messages: list[Message]) -> Said:
    said: Said = []
    for device, channel, payload in messages:
        try:
            said.append((device, decode(payload, _KINDS[channel], "message")))
        except RejectedError as error:
            log.debug("Ignored a message from %s: %s", device, error)
    return said


def _transact(fleet: Fleet, hear: Callable[[Work, Said], list[Reply]], said: Said) -> list[Reply]:
    """After a failure each half is tried apart, so one device's message cannot cost another's."""
    if not said:
        return []
    try:
        with fleet.write(devices={device for device, _ in said}) as work:
            return hear(work, said)
    except StoreError:
        raise
    except Exception:
        if not (half := len(said) // 2):
            log.exception("Could not take a message from %s.", said[0][0])
            return []
    return _transact(fleet, hear, said[:half]) + _transact(fleet, hear, said[half:])


def _hear_statuses(work: Work, said: Said) -> list[Reply]:
    greeting = any(isinstance(it, Status) and it.hello for _, it in said)
    senders, columns = {sender for sender, _ in said}, () if greeting else statuses.COLUMNS
    devices = {it.id: it for it in inventory.load(work, senders, *columns)}
    replies: list[Reply] = []
    for sender, document in said:
        if isinstance(document, Goodbye):
            if sender in devices:
                statuses.hear_goodbye(work, devices[sender], document)
        elif desired := statuses.hear_status(work, sender, document):
            replies.append((sender, Channel.DESIRED, desired))
            work.to_notify.discard(sender)
    return replies


def _hear_telemetry(work: Work, said: Said) -> list[Reply]:
    senders = inventory.load(work, {sender for sender, _ in said}, *telemetry.COLUMNS)
    devices = {it.id: it for it in senders if not it.revoked}
    batches = [(devices[it], batch) for it, batch in said if it in devices and batch.records]
    telemetry.store(work, batches)
    return [(it.id, Channel.RECEIPT, Receipt(batch.records[-1].id)) for it, batch in batches]
