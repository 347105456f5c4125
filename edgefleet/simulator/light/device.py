"""A light device's side of the conversation, with the agent's own timing and back-off."""

import asyncio
import itertools
import random
import secrets
import time
from collections import Counter
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgefleet.simulator.light.fetching import Fetching
from edgefleet.simulator.light.holdings import Holdings
from edgefleet.simulator.light.reports import Reports
from edgefleet.simulator.light.wire import Wire
from edgefleet.simulator.scenario import Scenario
from edgefleet.simulator.worker import Site
from edgefleet_agent.link.conversation import LONGEST_KEEPALIVE_SECONDS, MAX_UNANSWERED
from edgefleet_agent.link.link import STABLE_SECONDS
from edgefleet_agent.monitoring.monitor import VITALS_EVERY_HEARTBEATS
from edgefleet_agent.settings import Settings
from edgefleet_agent.state.identity import Keystore
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.assignment import verify_assignment
from edgefleet_ota.formats import decode
from edgefleet_ota.messages import Desired, Goodbye, Hello, Status
from edgefleet_ota.mqtt import retry_delay
from edgefleet_ota.telemetry import Event, Receipt
from edgefleet_ota.tls import client_context
from edgefleet_ota.topics import Channel
from edgefleet_ota.trust.client import Trust, with_roots

PATIENCE = Settings.reply_timeout_seconds


@cache
def _shared(trust: Trust) -> Trust:
    """So that it is parsed once, and not for each device."""
    return trust


class LightDevice:
    def __init__(self, folder: Path, hello: Hello, scenario: Scenario, sent: Counter[str]) -> None:
        self._scenario, self._keystore = scenario, Keystore(folder, required=True)
        identity = self._keystore.identity
        self._hello = replace(
            hello, name=identity.name, labels=identity.labels, certificate=identity.certificate
        )
        self._keystore.trust = _shared(self._keystore.trust)
        self._tls = cache(partial(client_context, identity=(identity.certificate, identity.key)))
        self._digest, self._root = self._hello.digest, self._keystore.trust.root_id
        self._instance, self._counter, self._connection = (
            secrets.token_hex(4),
            itertools.count(),
            "",
        )
        self._wire = Wire(identity.device, self._hear)
        self._fetching = Fetching(lambda payload: self._wire.send(Channel.FETCH, payload))
        self.reports = Reports(Site(folder.name, ()), scenario, sent)
        self.holdings = Holdings(folder, self._fetching, self._changed)
        self._answered = self._with_hello = False
        self._unanswered = self._batch_tries = 0
        self._status_due = self._batch_due = 0.0
        self._following: asyncio.Task[None] | None = None

    async def stay_connected(self) -> None:
        failures = 0
        while True:
            start = time.monotonic()
            for url in self._keystore.trust.fleet.endpoints.brokers:
                with suppress(OSError):
                    await self._converse(url)
            stable = self._answered and time.monotonic() - start > STABLE_SECONDS
            failures, self._answered = 0 if stable else failures + 1, False
            await asyncio.sleep(retry_delay(failures, PATIENCE / 8))

    async def keep_reporting(self) -> None:
        period, heartbeat = self._scenario.report_seconds, self._scenario.heartbeat_seconds
        due = time.monotonic() + random.uniform(0, period)
        between_vitals = max(1, round(VITALS_EVERY_HEARTBEATS * heartbeat / period))
        for count in itertools.count(random.randrange(between_vitals)):
            await asyncio.sleep(due - time.monotonic())
            due += period
            for name, model in self.holdings.models.items():
                if model.serving:
                    self.reports.add_metrics(name, model.serving)
            if count % between_vitals == 0:
                self.reports.add_vitals(between_vitals * period)
            self._send_telemetry()

    def run_once(self) -> None:
        """Call it about once a second."""
        if self._unanswered > MAX_UNANSWERED:
            self._wire.close()
        elif self._connection:
            if time.monotonic() >= self._status_due:
                self._unanswered += 1
                self._send_status()
                self._wire.keep_alive()
            elif self._scenario.heartbeat_seconds > LONGEST_KEEPALIVE_SECONDS / 2:
                self._wire.keep_alive()
            self._send_telemetry()

    async def _converse(self, url: str) -> None:
        identity, name = self._keystore.identity, secrets.token_hex(4)
        authority = self._keystore.trust.fleet.authority
        goodbye = msgspec.json.encode(Goodbye(name, cause="lost"))
        keepalive = min(max(20, 2 * self._scenario.heartbeat_seconds), LONGEST_KEEPALIVE_SECONDS)
        self._wire = wire = Wire(identity.device, self._hear)
        try:
            tls = await asyncio.to_thread(self._tls, authority)
            await wire.open(url, tls, goodbye, int(keepalive))
            self._connection, self._status_due, self._batch_due, self._batch_tries = name, 0, 0, 0
            self.run_once()
            await wire.lost.wait()
            if self._answered:
                self.reports.add_event(Event("disconnected", "The connection was lost."))
        except asyncio.CancelledError:
            goodbye = msgspec.json.encode(Goodbye(name, cause="stopped"))
            raise
        finally:
            self._connection, self._unanswered = "", 0
            wire.send(Channel.GOODBYE, goodbye)
            wire.close()

    def _hear(self, channel: Channel, payload: bytes) -> None:
        with suppress(EdgefleetError):
            if channel is Channel.CHUNK:
                self._fetching.deliver(payload)
            elif channel is Channel.RECEIPT:
                self.reports.forget_through(decode(payload, Receipt, "receipt").through)
                self._batch_due, self._batch_tries = 0, 0
            elif channel is Channel.DESIRED:
                self._obey(decode(payload, Desired, "server's message"))
        self._send_telemetry()

    def _obey(self, desired: Desired) -> None:
        self._answered, self._unanswered = True, 0
        self._status_due = time.monotonic() + self._scenario.heartbeat_seconds
        asked, self._with_hello = desired.send_hello and not self._with_hello, desired.send_hello
        if asked:
            self._send_status()
        if desired.root_version > self._root[0]:
            self._following = self._following or asyncio.create_task(self._follow_roots())
            return
        fleet, device = self._keystore.trust.fleet, self._keystore.identity.device
        if desired.assignment:
            verified = verify_assignment(desired.assignment, fleet, device, self.holdings.serial)
            if verified.assignment.serial != self.holdings.serial:
                self.holdings.accept(verified.assignment)
        self.holdings.install_what_is_due(self._root[0])

    async def _follow_roots(self) -> None:
        with suppress(EdgefleetError):
            roots = await self._fetching.roots_after(self._root[0])
            self._root = self._keystore.update_trust(lambda it: with_roots(it, roots)).root_id
            self._status_due = 0
        self._following = None

    def _changed(self, event: Event | None) -> None:
        if event:
            self.reports.add_event(event)
        self._send_status()

    def _send_status(self) -> None:
        self._status_due = time.monotonic() + PATIENCE / 4 * 2**self._unanswered
        status = Status(
            instance=self._instance,
            connection=self._connection,
            counter=next(self._counter),
            heartbeat_seconds=self._scenario.heartbeat_seconds,
            serial=self.holdings.serial,
            root=self._root,
            hello_digest=self._digest,
            hello=self._hello if self._with_hello else None,
            models=self.holdings.models,
        )
        self._wire.send(Channel.STATUS, msgspec.json.encode(status))

    def _send_telemetry(self) -> None:
        ready = self.reports.waiting and self._answered and not self._with_hello
        if ready and (now := time.monotonic()) >= self._batch_due:
            self._wire.send(Channel.TELEMETRY, msgspec.json.encode(self.reports.oldest()))
            self._batch_due = now + PATIENCE * 2**self._batch_tries
            self._batch_tries = min(self._batch_tries + 1, 6)
