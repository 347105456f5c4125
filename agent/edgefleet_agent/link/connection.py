"""Runs the conversation with the server over one MQTT connection, on the link's thread."""

import queue
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from edgefleet_agent.decisions.conversation import BATCH_BYTES, Conversation
from edgefleet_agent.device import Device
from edgefleet_agent.link.remote_commands import RemoteCommands
from edgefleet_agent.link.sample_sender import SampleSender
from edgefleet_agent.update.downloader import OFFLINE
from edgefleet_agent.update.fetcher import UpdateSource
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.messages import Desired
from edgefleet_ota.mqtt import Connection
from edgefleet_ota.telemetry import Receipt
from edgefleet_ota.tls import client_context
from edgefleet_ota.topics import Channel, downlink
from edgefleet_ota.transfer.remote import Remote
from edgefleet_ota.trust.client import ask_time, refresh_root


class Route(NamedTuple):
    """A way to the broker, and what to do whenever the server answers over it."""

    proxy: str | None
    on_answer: Callable[[], None]


class ServerConnection:
    def __init__(
        self,
        device: Device,
        conversation: Conversation,
        commands: RemoteCommands,
        samples: SampleSender,
        url: str,
        route: Route,
    ) -> None:
        self._device, self._conversation = device, conversation
        self._commands, self._samples, self._route = commands, samples, route
        identity, fleet = device.keystore.identity, device.keystore.trust.fleet
        self._id, self._timeout = identity.device, device.settings.now.reply_timeout_seconds
        tls = client_context(fleet.authority, (identity.certificate, identity.key))
        self._mqtt = Connection(url, self._id, tls, self._on_message, route.proxy)
        self._remote = Remote(
            lambda payload: self._send(Channel.FETCH, payload), self._is_closed, self._timeout
        )
        self._inbox: queue.Queue[tuple[Channel, bytes]] = queue.Queue(64)

    def open(self) -> None:
        self._mqtt.set_will(self._id, Channel.GOODBYE, self._conversation.will())
        self._mqtt.open(downlink(self._id), self._conversation.keepalive_seconds)

    def run(self, on_heard: Callable[[], None]) -> None:
        """Run until the connection is lost, the conversation is over, or the agent stops."""
        device, conversation = self._device, self._conversation
        device.downloader.set_server(UpdateSource(self._remote, ask_time))
        self._commands.pieces.send = partial(self._send, Channel.UPLOAD)
        self._samples.pieces.send = partial(self._send, Channel.SAMPLE)
        try:
            while not (self._is_closed() or conversation.is_over(device.keystore.trust.fleet)):
                device.wake_link.clear()
                while not self._inbox.empty():
                    self._receive(*self._inbox.get())
                if conversation.is_heard:
                    on_heard()
                snapshot = device.snapshot()
                conversation.set_heartbeat(device.settings.now.heartbeat_seconds)
                self._send(Channel.STATUS, conversation.status(snapshot, time.monotonic()))
                if conversation.ending.answered and self._route.proxy != device.settings.now.proxy:
                    return
                if device.spool.has_records and conversation.is_batch_due(time.monotonic()):
                    batch = device.spool.oldest(BATCH_BYTES)
                    self._send(Channel.TELEMETRY, conversation.batch(batch, time.monotonic()))
                device.wake_link.wait(min(1, self._timeout / 4))
        finally:
            device.in_sync.clear()
            device.downloader.set_server(OFFLINE)
            self._send(Channel.GOODBYE, conversation.goodbye(is_stopping=device.stopping.is_set()))
            self._mqtt.close()

    def _is_closed(self) -> bool:
        return self._mqtt.lost.is_set() or self._device.stopping.is_set()

    def _on_message(self, _device: str, channel: Channel, payload: bytes) -> None:
        if channel is Channel.CHUNK:
            self._remote.deliver(payload)
        elif channel is Channel.STORED:
            self._commands.pieces.deliver(payload)
        elif channel is Channel.SAMPLE_STORED:
            self._samples.pieces.deliver(payload)
        else:
            with suppress(queue.Full):
                self._inbox.put_nowait((channel, payload))
            self._device.wake_link.set()

    def _receive(self, channel: Channel, payload: bytes) -> None:
        try:
            match self._conversation.receive(channel, payload, time.monotonic()):
                case Desired() as desired:
                    self._carry_out(desired)
                case Receipt() as receipt:
                    self._device.spool.forget_through(receipt.through)
        except (EdgefleetError, OSError) as error:
            if event := self._conversation.refuse(error, time.monotonic()):
                self._device.events.report(event.code, event.message)

    def _carry_out(self, desired: Desired) -> None:
        device = self._device
        self._route.on_answer()
        if desired.root_version > device.keystore.trust.root_version:
            device.keystore.update_trust(lambda trust: refresh_root(trust, self._remote))
        if desired.assignment is not None:
            device.accept(desired.assignment)
        if desired.settings is not None:
            device.accept_settings(desired.settings)
        if desired.command is not None:
            self._commands.accept(desired.command)
        if self._conversation.carried_out(desired) and not device.in_sync.is_set():
            device.in_sync.set()
            device.downloader.wake_installers()

    def _send(self, channel: Channel, payload: bytes | None) -> None:
        if payload:
            self._mqtt.send(self._id, channel, payload)
