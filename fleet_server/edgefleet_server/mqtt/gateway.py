"""The server's connection to the broker.

Statuses, telemetry, chunks, uploads and samples have a queue each, so none holds up another. A
message that finds its queue full, or its device past its rate limit, is dropped, and the device
repeats it.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial

import msgspec

from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.mqtt import Connection, retry_delay
from edgefleet_ota.tls import client_context
from edgefleet_ota.topics import MAX_PACKET_BYTES, Channel
from edgefleet_server.errors import StoreError
from edgefleet_server.fleet import Fleet
from edgefleet_server.intake.samples import SampleIntake
from edgefleet_server.mqtt import objects, replies
from edgefleet_server.mqtt.message_queue import Message, MessageQueue
from edgefleet_server.mqtt.rate_limit import RateLimiter, Verdict
from edgefleet_server.mqtt.replies import Reply
from edgefleet_server.registry.deltas import Deltas
from edgefleet_server.replicas import Replica
from edgefleet_server.trust.tls_files import TlsFiles

log = logging.getLogger(__name__)

KEEPALIVE_SECONDS = 20
QUIET_FAILURES = 6  # A broker needs a moment to start. After these, each cause is logged once.
LINGER_SECONDS = 0.2
CHUNKS_UNSENT = 16  # More would only fill the memory, and stand in the way of other replies.


class Gateway:
    def __init__(
        self, fleet: Fleet, url: str, tls: TlsFiles, replica: Replica, on_news: Callable[[], None]
    ) -> None:
        self._fleet, self._url, self._tls, self._replica, self._on_news = (
            fleet,
            url,
            tls,
            replica,
            on_news,
        )
        self._deltas = Deltas(fleet)
        self._rate_limiter = RateLimiter()
        # So that files starve no status, and samples no file.
        self._limiters = {
            it: RateLimiter(MAX_PACKET_BYTES) for it in (Channel.UPLOAD, Channel.SAMPLE)
        }
        self._samples = SampleIntake(fleet)
        self._connection: Connection | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._stay_connected, name="broker link")
        statuses = MessageQueue(
            "statuses", partial(self._answer, replies.to_statuses), LINGER_SECONDS
        )
        reports = MessageQueue(
            "telemetry", partial(self._answer, replies.to_telemetry), LINGER_SECONDS
        )
        self._queues = {
            Channel.STATUS: statuses,
            Channel.GOODBYE: statuses,
            Channel.TELEMETRY: reports,
            Channel.FETCH: MessageQueue("chunks", self._serve),
            Channel.UPLOAD: MessageQueue("uploads", partial(self._answer, replies.to_uploads)),
            Channel.SAMPLE: MessageQueue("samples", self._take_samples),
        }
        self.connected = threading.Event()
        self.blocked: frozenset[str] = frozenset()
        self.flooding: set[str] = set()  # For the server to take out, and mute.
        self.taken = dict.fromkeys(self._queues, 0)
        self.dropped = {"queue_full": 0, "rate_limit": 0}

    @property
    def queued(self) -> int:
        return sum(map(len, set(self._queues.values())))

    def start(self) -> None:
        for queue in set(self._queues.values()):
            queue.start()
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()
        for queue in set(self._queues.values()):
            queue.close()
        self._deltas.close()

    def notify(self, devices: Iterable[str]) -> None:
        self._reply(replies.news(self._fleet, devices))

    def _stay_connected(self) -> None:
        failures, told = 0, set[str]()
        while not self._stopping.wait(retry_delay(failures, 0.1, 10)):
            name = self._replica.name
            try:
                identity = self._tls.client_of(name).read_text()
                tls = client_context(self._tls.authority.read_text(), (identity, identity))
                self._connection = connection = Connection(self._url, name, tls, self._enqueue)
                connection.on_stray = self._is_allowed
                connection.open(self._replica.subscription, KEEPALIVE_SECONDS)
            except (EdgefleetError, OSError) as error:
                if (failures := failures + 1) >= QUIET_FAILURES and str(error) not in told:
                    told.add(str(error))
                    log.warning("%s Still trying.", error)
                continue
            failures, told = 0, set()
            self._fleet.restart_listening()
            self.connected.set()
            while not connection.lost.wait(0.1) and not self._stopping.is_set():
                pass
            self.connected.clear()
            connection.close()

    def _enqueue(self, device: str, channel: Channel, payload: bytes) -> None:
        if device in self.blocked or (queue := self._queues.get(channel)) is None:
            return
        # A download may go as fast as its turns come, so a request costs only once it jostles.
        over_its_share = queue.has_had_its_share(device)
        free = channel is Channel.FETCH and not over_its_share
        if not (free or self._is_allowed(device, len(payload), channel)) or over_its_share:
            self.dropped["rate_limit"] += 1
        elif queue.offer(Message(device, channel, payload)):
            self.taken[channel] += 1
        else:
            self.dropped["queue_full"] += 1

    def _is_allowed(self, device: str, size: int, channel: Channel | None = None) -> bool:
        limiter = (channel and self._limiters.get(channel)) or self._rate_limiter
        verdict = limiter.charge(device, size, time.monotonic())
        if verdict is Verdict.FLOOD and device not in self.blocked:
            self.flooding.add(device)
        return verdict is Verdict.TAKE

    def _answer(
        self, answer: Callable[[Fleet, list[Message]], list[Reply]], messages: list[Message]
    ) -> None:
        self._fleet.database.priority.give_way()
        try:
            self._reply(answer(self._fleet, messages))
        except StoreError as error:
            self._pause_after(error)
        self._on_news()

    def _serve(self, messages: list[Message]) -> None:
        self._fleet.database.priority.give_way()
        try:
            with self._fleet.read() as work:
                answers = objects.answers(work, self._deltas, messages)
                for count, (device, chunk) in enumerate(answers, 1):
                    self._send(device, Channel.CHUNK, chunk.encode())
                    if self._connection and count % CHUNKS_UNSENT == 0:
                        self._connection.drain()
        except StoreError as error:
            self._pause_after(error)
        if self._connection:
            self._connection.drain()

    def _take_samples(self, messages: list[Message]) -> None:
        for message in messages:
            if self._stopping.is_set():
                return
            self._fleet.database.priority.give_way()
            began = time.thread_time()
            self._reply(replies.to_sample(self._samples, message))
            self._stopping.wait(time.thread_time() - began)  # Half the processor, at most.

    def _pause_after(self, error: StoreError) -> None:
        log.warning("%s Devices will repeat their messages.", error)
        self._fleet.restart_listening()
        self._stopping.wait(1)

    def _reply(self, told: Iterable[Reply]) -> None:
        for device, channel, document in told:
            self._send(device, channel, msgspec.json.encode(document))

    def _send(self, device: str, channel: Channel, payload: bytes) -> None:
        if self._connection:
            self._connection.send(device, channel, payload)
