"""A light device: the agent's own conversation, run on an event loop."""

import asyncio
import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from msgspec.structs import replace

from edgefleet.simulator.light.connection import AsyncConnection
from edgefleet.simulator.light.downloads import Downloads
from edgefleet.simulator.light.models import Models
from edgefleet.simulator.light.reports import Reports
from edgefleet.simulator.light.settings import LightSettings
from edgefleet.simulator.scenario import Scenario
from edgefleet.simulator.worker import Site
from edgefleet_agent.decisions.conversation import Conversation, Ending, Reporter, Snapshot
from edgefleet_agent.decisions.reconnects import CLONE_PAUSE_SECONDS, Reconnects, brokers_to_try
from edgefleet_agent.monitoring.monitor import VITALS_EVERY_HEARTBEATS
from edgefleet_agent.settings import Settings
from edgefleet_agent.state.identity import Keystore
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.assignment import verify_assignment
from edgefleet_ota.commands import Command
from edgefleet_ota.messages import CommandStatus, Desired, Hello, Problem
from edgefleet_ota.telemetry import Event, Receipt
from edgefleet_ota.tls import client_context
from edgefleet_ota.topics import Channel
from edgefleet_ota.trust.client import Trust, following_roots
from edgefleet_ota.trust.envelope import open_envelope

TIMEOUT_SECONDS = Settings.reply_timeout_seconds


@cache
def _shared(trust: Trust) -> Trust:
    """The first equal object, so that the root is parsed once and not for each device."""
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
        self._settings = LightSettings(folder, scenario.heartbeat_seconds)
        self._reporter = Reporter(self._settings.heartbeat_seconds)
        self._broker: str | None = None  # The last that worked.
        self._open: tuple[Conversation, AsyncConnection] | None = None
        self._downloads = Downloads(partial(self._send, Channel.FETCH))
        self._following_roots: asyncio.Task[None] | None = None
        self.reports = Reports(Site(folder.name, ()), scenario, sent)
        self.models = Models(folder, self._downloads, self._on_change)

    async def stay_connected(self) -> None:
        reconnects = Reconnects(TIMEOUT_SECONDS)
        while True:
            start, ending = time.monotonic(), await self._try_brokers()
            reconnects.ended(ending, time.monotonic() - start)
            delay = reconnects.delay(self._settings.heartbeat_seconds, metered=False)
            await asyncio.sleep(CLONE_PAUSE_SECONDS if ending.is_clone else delay)

    async def keep_reporting(self) -> None:
        period, heartbeat = self._scenario.report_seconds, self._scenario.heartbeat_seconds
        due = time.monotonic() + random.uniform(0, period)
        between_vitals = max(1, round(VITALS_EVERY_HEARTBEATS * heartbeat / period))
        for count in itertools.count(random.randrange(between_vitals)):
            await asyncio.sleep(due - time.monotonic())
            due += period
            for name, model in self.models.statuses.items():
                if model.serving:
                    self.reports.add_metrics(name, model.serving)
            if count % between_vitals == 0:
                self.reports.add_vitals(between_vitals * period)
            self.send_what_is_due()

    def send_what_is_due(self, *, has_changed: bool = False) -> None:
        """Call it about once a second."""
        if not self._open:
            return
        (conversation, connection), now = self._open, time.monotonic()
        if has_changed or conversation.is_status_due(now):
            models = self.models
            snapshot = Snapshot(
                models.serial,
                self._root,
                self._hello,
                self._digest,
                models.statuses,
                self._settings.status,
                models.retired,
            )
            self._send(Channel.STATUS, conversation.status(snapshot, now))
            if conversation.is_over(self._keystore.trust.fleet):  # Only now can that change.
                # Later, because this may be paho's callback, in which it writes nothing.
                asyncio.get_running_loop().call_soon(partial(self._close, is_stopping=False))
                return
        if self.reports.waiting and conversation.is_batch_due(now):
            self._send(Channel.TELEMETRY, conversation.batch(self.reports.oldest(), now))
        connection.keep_alive(now)

    async def _try_brokers(self) -> Ending:
        for url in brokers_to_try(self._keystore.trust.fleet.endpoints.brokers, self._broker):
            fleet = self._keystore.trust.fleet
            conversation = Conversation(self._reporter, fleet, TIMEOUT_SECONDS, math.inf)
            with suppress(OSError, asyncio.TimeoutError):
                await self._connect(url, conversation)
            if conversation.ending.answered:
                self._broker = url
                self.reports.add_event(Event("disconnected", "The connection was lost."))
                return conversation.ending
        return Ending()

    async def _connect(self, url: str, conversation: Conversation) -> None:
        """Returns when the connection ends."""
        tls = await asyncio.to_thread(self._tls, self._keystore.trust.fleet.authority)
        receive = partial(self._receive, conversation)
        connection = AsyncConnection(url, self._keystore.identity.device, tls, receive)
        try:
            await connection.open(conversation.will(), conversation.keepalive_seconds)
            self._open = conversation, connection
            self.send_what_is_due()
            await connection.lost.wait()
        finally:
            self._close(is_stopping=True)  # If it is still open, the task was cancelled.
            connection.close()

    def _close(self, *, is_stopping: bool) -> None:
        if self._open:
            (conversation, connection), self._open = self._open, None
            connection.send(Channel.GOODBYE, conversation.goodbye(is_stopping=is_stopping))
            connection.close()

    def _receive(self, conversation: Conversation, channel: Channel, payload: bytes) -> None:
        if channel is Channel.CHUNK:
            self._downloads.deliver(payload)
            return
        with self._refusing(conversation):
            match conversation.receive(channel, payload, time.monotonic()):
                case Desired() as desired if desired.root_version <= self._root[0]:
                    self._carry_out(conversation, desired)
                case Desired() as desired if not self._following_roots:
                    work = self._follow_roots(conversation, desired)
                    self._following_roots = asyncio.create_task(work)
                case Receipt() as receipt:
                    self.reports.forget_through(receipt.through)
        self.send_what_is_due(has_changed=channel is Channel.DESIRED)

    async def _follow_roots(self, conversation: Conversation, desired: Desired) -> None:
        with self._refusing(conversation):
            roots = await self._downloads.roots_after(self._root[0])
            self._root = self._keystore.update_trust(lambda it: following_roots(it, roots)).root_id
            self._carry_out(conversation, desired)
        self._following_roots = None
        self.send_what_is_due(has_changed=True)

    def _carry_out(self, conversation: Conversation, desired: Desired) -> None:
        if desired.assignment:
            fleet, device = self._keystore.trust.fleet, self._keystore.identity.device
            self.models.accept(
                verify_assignment(desired.assignment, fleet, device, self.models.serial)
            )
        if desired.settings:
            self._settings.accept(desired.settings, self._keystore)
            conversation.set_heartbeat(self._settings.heartbeat_seconds)
        if desired.command:
            command = open_envelope(desired.command, self._keystore.trust.fleet, Command)
            problem = Problem("unsupported", "A light device takes no commands.")
            self._reporter.command = CommandStatus(command.number, problem)
        conversation.carried_out(desired)
        self.models.start_installs(self._root[0])

    @contextmanager
    def _refusing(self, conversation: Conversation) -> Iterator[None]:
        try:
            yield
        except (EdgefleetError, OSError) as error:
            if event := conversation.refuse(error, time.monotonic()):
                self.reports.add_event(event)

    def _on_change(self, event: Event | None) -> None:
        if event:
            self.reports.add_event(event)
        self.send_what_is_due(has_changed=True)

    def _send(self, channel: Channel, payload: bytes | None) -> None:
        if payload and self._open:
            self._open[1].send(channel, payload)
