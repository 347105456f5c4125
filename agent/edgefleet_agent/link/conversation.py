"""What a device says and hears over one connection."""

import logging
import queue
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from edgefleet_agent.device import Device
from edgefleet_agent.link.reporter import Reporter
from edgefleet_agent.update.downloader import OFFLINE
from edgefleet_agent.update.fetcher import UpdateSource
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.errors import RejectedError
from edgefleet_ota.formats import decode
from edgefleet_ota.messages import Desired, Goodbye, Problem, Status
from edgefleet_ota.mqtt import Connection
from edgefleet_ota.telemetry import Receipt
from edgefleet_ota.tls import client_context
from edgefleet_ota.topics import MAX_PAYLOAD_BYTES, Channel, downlink
from edgefleet_ota.transfer.remote import Remote
from edgefleet_ota.trust.client import ask_time, refresh_root

log = logging.getLogger(__name__)

MAX_UNANSWERED = 6
LONGEST_KEEPALIVE_SECONDS = 240  # Mobile networks forget a connection that is silent for longer.
BATCH_BYTES = MAX_PAYLOAD_BYTES // 2


@dataclass
class Ending:
    answered: bool = False
    renew: bool = False
    stand_down: bool = False


class Conversation:
    def __init__(self, device: Device, reporter: Reporter, url: str, renew_after: float) -> None:
        self._renew_after = renew_after
        self._device, self._reporter = device, reporter
        identity, self._id = device.keystore.identity, device.keystore.identity.device
        self._fleet = device.keystore.trust.fleet
        tls = client_context(self._fleet.authority, (identity.certificate, identity.key))
        self._connection = Connection(url, self._id, tls, self._on_message, device.settings.proxy)
        self._name = secrets.token_hex(4)
        self._patience = self._device.settings.reply_timeout_seconds
        self._remote = Remote(
            lambda payload: self._send(Channel.FETCH, payload),
            lambda: self._connection.lost.is_set() or self._device.stopping.is_set(),
            self._patience,
        )
        self._inbox: queue.Queue[tuple[Channel, bytes]] = queue.Queue(64)
        self._ending = Ending()
        self._said: object = None
        self._with_hello = False
        self._unanswered = 0
        self._status_due = self._batch_due = 0.0
        self._batch_tries = 0

    def open(self) -> None:
        self._connection.set_will(self._id, Channel.GOODBYE, self._goodbye("lost"))
        keepalive = int(max(20, 2 * self._device.settings.heartbeat_seconds))
        self._connection.open(downlink(self._id), min(keepalive, LONGEST_KEEPALIVE_SECONDS))

    def hold(self) -> Ending:
        """Until the connection is lost, the server stays silent, or there is a reason to leave."""
        self._device.downloader.set_server(UpdateSource(self._remote, ask_time))
        try:
            while not self._is_over():
                self._device.wake_link.clear()
                while not self._inbox.empty():
                    self._hear(*self._inbox.get())
                self._send_status()
                self._send_telemetry()
                self._device.wake_link.wait(min(1, self._patience / 4))
        finally:
            self._device.in_sync.clear()
            self._device.downloader.set_server(OFFLINE)
            cause = "stopped" if self._device.stopping.is_set() else "reconnecting"
            self._send(Channel.GOODBYE, self._goodbye(cause))
            self._connection.close()
        return self._ending

    def _is_over(self) -> bool:
        fleet = self._device.keystore.trust.fleet
        moved = (fleet.authority, fleet.endpoints) != (self._fleet.authority, self._fleet.endpoints)
        told = self._ending.renew or self._ending.stand_down
        lost = self._connection.lost.is_set() or self._unanswered > MAX_UNANSWERED
        return moved or told or lost or self._device.stopping.is_set()

    def _on_message(self, _device: str, channel: Channel, payload: bytes) -> None:
        if channel is Channel.CHUNK:
            self._remote.deliver(payload)
        else:
            with suppress(queue.Full):
                self._inbox.put_nowait((channel, payload))
            self._device.wake_link.set()

    def _hear(self, channel: Channel, payload: bytes) -> None:
        try:
            if channel is Channel.DESIRED:
                self._obey(decode(payload, Desired, "server's message"))
            elif channel is Channel.RECEIPT:
                self._device.spool.forget_through(decode(payload, Receipt, "receipt").through)
                self._batch_due, self._batch_tries = 0, 0
        except (EdgefleetError, OSError) as error:
            problem = Problem.of(error)
            if not isinstance(error, RejectedError):  # Ask again soon: this one may pass.
                self._status_due = min(self._status_due, time.monotonic() + 2 * self._patience)
            if problem != self._reporter.refusal:
                self._reporter.refusal = problem
                self._device.events.report(problem.code, f"Refused a message. {problem.message}")

    def _obey(self, desired: Desired) -> None:
        self._ending.answered, self._unanswered = True, 0
        self._status_due = time.monotonic() + self._device.settings.heartbeat_seconds
        self._ending.stand_down |= desired.stand_down == self._reporter.instance
        self._ending.renew |= desired.renew_certificate and time.monotonic() >= self._renew_after
        if desired.send_hello and not self._with_hello:
            self._status_due = 0
        self._with_hello = desired.send_hello
        keystore = self._device.keystore
        if desired.root_version > keystore.trust.root_version:
            keystore.update_trust(lambda trust: refresh_root(trust, self._remote))
        if desired.assignment is not None:
            self._device.accept(desired.assignment)
        self._reporter.refusal = None
        if not (desired.send_hello or desired.stand_down or self._device.in_sync.is_set()):
            self._device.in_sync.set()
            self._device.downloader.wake_installers()

    def _send_status(self) -> None:
        now = time.monotonic()
        status = self._reporter.status(self._name, with_hello=self._with_hello)
        if now >= self._status_due or _gist(status) != self._said:
            self._said = _gist(status)
            self._unanswered += now >= self._status_due
            self._status_due = now + self._patience / 4 * 2**self._unanswered
            self._send(Channel.STATUS, msgspec.json.encode(status))

    def _send_telemetry(self) -> None:
        ready = self._ending.answered and not self._with_hello and self._device.spool.has_records
        if ready and time.monotonic() >= self._batch_due:
            batch = self._device.spool.oldest(BATCH_BYTES)
            if batch.records:
                self._send(Channel.TELEMETRY, msgspec.json.encode(batch))
                self._batch_due = time.monotonic() + self._patience * 2**self._batch_tries
                self._batch_tries = min(self._batch_tries + 1, 6)

    def _send(self, channel: Channel, payload: bytes) -> None:
        self._connection.send(self._id, channel, payload)

    def _goodbye(self, cause: str) -> bytes:
        return msgspec.json.encode(Goodbye(self._name, cause=cause))


def _gist(status: Status) -> object:
    """What makes a status news. Download progress is news about once a megabyte."""
    models = {
        name: msgspec.structs.replace(
            model, bytes_received=model.bytes_received >> 20, agreement=None
        )
        for name, model in status.models.items()
    }
    return status.serial, status.root, status.hello_digest, status.refusal, models
