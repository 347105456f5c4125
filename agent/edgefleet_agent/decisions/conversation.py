"""The device's side of the protocol: what to send to the server, when, and what its answers mean.

The agent's link and the simulator's light devices both drive this. They move the bytes, and carry
out what the server asks.
"""

import itertools
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from edgefleet_ota.assignment import Serial
from edgefleet_ota.errors import RejectedError
from edgefleet_ota.formats import decode
from edgefleet_ota.messages import (
    MAX_TEXT,
    CaptureStatus,
    CommandStatus,
    Desired,
    Goodbye,
    Hello,
    ModelStatus,
    Problem,
    SettingsStatus,
    Status,
)
from edgefleet_ota.telemetry import Batch, Event, Receipt
from edgefleet_ota.topics import MAX_PAYLOAD_BYTES, Channel
from edgefleet_ota.trust.fleet import FleetInfo

MAX_UNANSWERED = 6
USUAL_UNANSWERED = 2  # The status on its way, and one that was lost.
STATUSES_REMEMBERED = 16
LONGEST_KEEPALIVE_SECONDS = 240  # Mobile networks forget a connection that is silent for longer.
BATCH_BYTES = MAX_PAYLOAD_BYTES // 2


class Snapshot(NamedTuple):
    """What a device has, at one moment."""

    serial: Serial
    root: tuple[int, str]
    hello: Hello
    hello_digest: str
    models: dict[str, ModelStatus]
    settings: SettingsStatus | None = None
    retired: bool = False
    capture: Mapping[str, CaptureStatus] = {}


class Reporter:
    """Writes the statuses of one run of a device, over all its connections."""

    def __init__(self, heartbeat_seconds: float) -> None:
        self.heartbeat_seconds = heartbeat_seconds
        self.instance = secrets.token_hex(4)
        self.refusal: Problem | None = None  # Why the server's last message was not taken.
        self.command: CommandStatus | None = None
        self.sent_at: dict[int, float] = {}  # When its latest statuses were sent, by counter.
        self._counter = itertools.count()

    def status(self, connection: str, snapshot: Snapshot, *, with_hello: bool) -> Status:
        return Status(
            instance=self.instance,
            connection=connection,
            counter=next(self._counter),
            heartbeat_seconds=self.heartbeat_seconds,
            serial=snapshot.serial,
            root=snapshot.root,
            hello_digest=snapshot.hello_digest,
            hello=snapshot.hello if with_hello else None,
            models=snapshot.models,
            refusal=self.refusal,
            settings=snapshot.settings,
            command=self.command,
            retired=snapshot.retired,
            capture=dict(snapshot.capture),
        )


@dataclass
class Ending:
    """How a connection went."""

    answered: bool = False
    renew: bool = False  # The server asked the device to renew its certificate.
    is_clone: bool = False  # Another device uses this identity.


class Conversation:
    """The protocol over one connection. Each message is repeated until the server answers it."""

    def __init__(
        self, reporter: Reporter, fleet: FleetInfo, timeout_seconds: float, renew_after: float
    ) -> None:
        """A request to renew the certificate is ignored until the time `renew_after`."""
        self._reporter, self._fleet = reporter, fleet
        self._timeout, self._renew_after = timeout_seconds, renew_after
        self._name = secrets.token_hex(4)
        self._last_sent: object = None
        self._with_hello, self._is_in_doubt = False, True
        self._unanswered = self._batch_tries = 0
        self._status_due = self._batch_due = 0.0
        self.ending = Ending()

    @property
    def keepalive_seconds(self) -> int:
        return int(min(max(20, 2 * self._reporter.heartbeat_seconds), LONGEST_KEEPALIVE_SECONDS))

    @property
    def is_heard(self) -> bool:
        """Whether the server answers. A broker also lets a device in while it does not."""
        return not self._is_in_doubt and self._unanswered <= USUAL_UNANSWERED

    def doubt(self) -> None:
        """Sends a status at once, and counts as unheard until the server answers."""
        self._is_in_doubt, self._status_due = True, 0

    def set_heartbeat(self, seconds: float) -> None:
        """The next status tells the server. A change of settings makes one due."""
        self._reporter.heartbeat_seconds = seconds

    def is_over(self, fleet: FleetInfo) -> bool:
        """Whether to disconnect, given the fleet as the latest trusted root describes it."""
        began = self._fleet
        has_moved = (fleet.authority, fleet.endpoints) != (began.authority, began.endpoints)
        was_asked = self.ending.renew or self.ending.is_clone
        return has_moved or was_asked or self._unanswered > MAX_UNANSWERED

    def receive(self, channel: Channel, payload: bytes, now: float) -> Desired | Receipt | None:
        """Read a message for the caller to carry out. If either step fails, call `refuse`."""
        if channel is Channel.RECEIPT:
            receipt = decode(payload, Receipt, "receipt")
            self._batch_due, self._batch_tries = 0, 0
            return receipt
        if channel is not Channel.DESIRED:
            return None
        desired = decode(payload, Desired, "server's message")
        self.ending.answered, self._unanswered, self._is_in_doubt = True, 0, False
        self.ending.is_clone |= desired.stand_down == self._reporter.instance
        self.ending.renew |= desired.renew_certificate and now >= self._renew_after
        is_hello_due = desired.send_hello and not self._with_hello
        self._status_due = 0 if is_hello_due else now + self._reporter.heartbeat_seconds
        self._with_hello = desired.send_hello
        return desired

    def carried_out(self, desired: Desired) -> bool:
        """Note that its roots and assignment were taken. True if the server holds no order back."""
        self._reporter.refusal = None
        return not (desired.send_hello or desired.stand_down)

    def refuse(self, error: Exception, now: float) -> Event | None:
        """Note that a message was not taken. Returns an event to report, unless it is a repeat."""
        if not isinstance(error, RejectedError):  # Ask again soon: this one may pass.
            self._status_due = min(self._status_due, now + 2 * self._timeout)
        if (problem := Problem.of(error)) == self._reporter.refusal:
            return None
        self._reporter.refusal = problem
        return Event(problem.code, f"Refused a message. {problem.message}"[:MAX_TEXT])

    def is_status_due(self, now: float) -> bool:
        return now >= self._status_due

    def status(self, snapshot: Snapshot, now: float) -> bytes | None:
        """The status to send, if one is due or something has changed."""
        is_due, news = self.is_status_due(now), _news(snapshot, self._reporter)
        if not is_due and news == self._last_sent:
            return None
        self._last_sent = news
        self._unanswered += is_due
        self._status_due = now + self._timeout / 4 * 2**self._unanswered
        status = self._reporter.status(self._name, snapshot, with_hello=self._with_hello)
        (sent_at := self._reporter.sent_at)[status.counter] = now
        if len(sent_at) > STATUSES_REMEMBERED:
            del sent_at[next(iter(sent_at))]
        return msgspec.json.encode(status)

    def is_batch_due(self, now: float) -> bool:
        """Whether to send the oldest telemetry. The server must know the device first."""
        return self.ending.answered and not self._with_hello and now >= self._batch_due

    def batch(self, batch: Batch, now: float) -> bytes | None:
        """The message for a batch that is due. The next waits for its receipt, or for a timeout."""
        if not batch.records:
            return None
        self._batch_due = now + self._timeout * 2**self._batch_tries
        self._batch_tries = min(self._batch_tries + 1, 6)
        return msgspec.json.encode(batch)

    def will(self) -> bytes:
        """The goodbye that the broker sends if the connection dies."""
        return msgspec.json.encode(Goodbye(self._name, cause="lost"))

    def goodbye(self, *, is_stopping: bool) -> bytes:
        cause = "stopped" if is_stopping else "reconnecting"
        return msgspec.json.encode(Goodbye(self._name, cause=cause))


def _news(snapshot: Snapshot, reporter: Reporter) -> object:
    """The part of a status whose change is sent at once. Downloads count by the megabyte."""
    models = {
        name: replace(model, bytes_received=model.bytes_received >> 20, agreement=None)
        for name, model in snapshot.models.items()
    }
    told = (
        snapshot.serial,
        snapshot.root,
        snapshot.hello_digest,
        snapshot.settings,
        snapshot.retired,
    )
    return told, reporter.refusal, reporter.command, models
