"""The server's connection to the broker.

Chunks and conversations have a thread and a bounded queue each, so neither holds up the other.
A message that finds its queue full is dropped, and its device repeats it.
"""

import logging
import queue
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import msgspec

from device_targets.errors import EdgefleetError
from fleet_server.devices import inventory, presence, telemetry
from fleet_server.errors import StoreError
from fleet_server.fleet import Fleet, Work
from fleet_server.mqtt import objects
from fleet_server.registry.deltas import Deltas
from fleet_server.registry.permits import Permits
from fleet_server.store.tables import Device
from fleet_server.trust.tls_files import TlsFiles
from ota.errors import RejectedError
from ota.formats import decode
from ota.messages import Goodbye, Status
from ota.mqtt import Connection, retry_delay
from ota.telemetry import Batch, Receipt
from ota.tls import client_context
from ota.topics import SERVER_ID, Channel, uplink
from ota.transfer.chunks import Fetch

log = logging.getLogger(__name__)

MAX_QUEUED = 4096
PER_TRANSACTION = 200  # A commit costs far more than a message.
KEEPALIVE_SECONDS = 20

Message = tuple[str, Channel, bytes]


class Gateway:
    def __init__(self, fleet: Fleet, url: str, tls: TlsFiles, heard: Callable[[], None]) -> None:
        self._fleet, self._url, self._tls, self._heard = fleet, url, tls, heard
        self._deltas = Deltas(fleet)
        self._permits = Permits(fleet)
        self._connection: Connection | None = None
        self._fetches: queue.Queue[Message] = queue.Queue(MAX_QUEUED)
        self._talk: queue.Queue[Message] = queue.Queue(MAX_QUEUED)
        self._stopping = threading.Event()
        self.connected = threading.Event()
        self.revoked: frozenset[str] = frozenset()
        self._threads = [
            threading.Thread(target=self._stay_connected, name="broker link"),
            threading.Thread(target=self._drain, args=(self._fetches, self._serve), name="chunks"),
            threading.Thread(target=self._drain, args=(self._talk, self._converse), name="talk"),
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        self._deltas.close()

    def notify(self, devices: Iterable[str]) -> None:
        """Tell those that are online their news. The others ask when they come back."""
        with self._fleet.read() as work:
            for device in filter(None, (work.db.get(Device, it) for it in devices)):
                if inventory.is_online(device, work.now):
                    desired = msgspec.json.encode(presence.desired(work, device))
                    self._send(device.id, Channel.DESIRED, desired)

    def _stay_connected(self) -> None:
        failures = 0
        while not self._stopping.wait(retry_delay(failures, 0.1, 10)):
            try:
                identity = self._tls.client.read_text()
                tls = client_context(self._tls.authority.read_text(), (identity, identity))
                self._connection = connection = Connection(self._url, SERVER_ID, tls, self._enqueue)
                connection.open(uplink(), KEEPALIVE_SECONDS)
            except (EdgefleetError, OSError) as error:
                if (failures := failures + 1) == 6:
                    log.warning("%s Still trying.", error)
                continue
            failures, self._fleet.listening_since = 0, self._fleet.clock()
            self.connected.set()
            while not connection.lost.wait(0.1) and not self._stopping.is_set():
                pass
            self.connected.clear()
            connection.close()

    def _enqueue(self, device: str, channel: Channel, payload: bytes) -> None:
        if device not in self.revoked:
            with suppress(queue.Full):
                waiting = self._fetches if channel is Channel.FETCH else self._talk
                waiting.put_nowait((device, channel, payload))

    def _drain(
        self, waiting: queue.Queue[Message], handle: Callable[[list[Message]], None]
    ) -> None:
        while not self._stopping.is_set():
            messages = []
            with suppress(queue.Empty):
                messages.append(waiting.get(timeout=0.1))
                while len(messages) < PER_TRANSACTION:
                    messages.append(waiting.get_nowait())
            try:
                if messages:
                    handle(messages)
            except StoreError as error:
                log.warning("%s Devices will repeat their messages.", error)
                self._fleet.listening_since = self._fleet.clock()  # The silence was not theirs.
                self._stopping.wait(1)
            except Exception:
                log.exception("Dropped %d messages. Their devices will repeat them.", len(messages))

    def _serve(self, messages: list[Message]) -> None:
        for device, _, payload in messages:
            with suppress(RejectedError):
                chunk = objects.answer(
                    self._fleet,
                    self._deltas,
                    decode(payload, Fetch, "request"),
                    partial(self._permits.allow, device),
                )
                self._send(device, Channel.CHUNK, chunk.encode())

    def _converse(self, messages: list[Message]) -> None:
        replies = []
        with self._fleet.write() as work:
            for device, channel, payload in messages:
                try:
                    with work.db.begin_nested():  # One device's message cannot cost another's.
                        reply = _reply(work, device, channel, payload)
                except RejectedError as error:
                    log.debug("Ignored a message from %s: %s", device, error)
                except Exception:
                    log.exception("Could not take a message from %s.", device)
                else:
                    replies += [(device, *reply)] if reply else []
            work.to_notify -= {device for device, to, _ in replies if to is Channel.DESIRED}
        for device, channel, document in replies:  # Only now is what they promise on the disk.
            self._send(device, channel, msgspec.json.encode(document))
        self._heard()

    def _send(self, device: str, channel: Channel, payload: bytes) -> None:
        if self._connection:
            self._connection.send(device, channel, payload)


def _reply(work: Work, sender: str, channel: Channel, data: bytes) -> tuple[Channel, object] | None:
    if channel is Channel.STATUS:
        desired = presence.hear_status(work, sender, decode(data, Status, "status"))
        return (Channel.DESIRED, desired) if desired else None
    device = work.db.get(Device, sender)
    if device is None or device.revoked:
        return None
    if channel is Channel.GOODBYE:
        presence.hear_goodbye(work, device, decode(data, Goodbye, "goodbye"))
    elif channel is Channel.TELEMETRY and (batch := decode(data, Batch, "telemetry")).records:
        telemetry.store(work, device, batch)
        return Channel.RECEIPT, Receipt(batch.records[-1].id)
    return None
