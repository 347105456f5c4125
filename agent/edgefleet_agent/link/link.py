"""Keeps a device connected: tries each broker, renews its certificate, and backs off."""

import logging
import time
from functools import partial

from msgspec.structs import replace

from edgefleet_agent.decisions.conversation import Conversation, Ending, Reporter
from edgefleet_agent.decisions.reconnects import CLONE_PAUSE_SECONDS, Reconnects, brokers_to_try
from edgefleet_agent.device import Device
from edgefleet_agent.link.connection import ServerConnection
from edgefleet_agent.link.enrolment import renew
from edgefleet_common.errors import EdgefleetError

log = logging.getLogger(__name__)

START_SECONDS = 5


class Link:
    def __init__(self, device: Device) -> None:
        self._device, settings = device, device.settings
        self._timeout, heartbeat = settings.reply_timeout_seconds, settings.heartbeat_seconds
        self._reconnects = Reconnects(self._timeout, heartbeat, metered=settings.metered)
        self.reporter = Reporter(heartbeat)
        self.state = "connecting"

    def run(self) -> None:
        device, reconnects = self._device, self._reconnects
        for name in device.journal.state.models:  # Answering comes first.
            device.model(name).supervisor.has_run.wait(START_SECONDS)
        self._device.hello()  # Probing takes seconds, which an open connection should not wait for.
        while not device.stopping.is_set():
            start, ending = time.monotonic(), self._try_brokers()
            reconnects.ended(ending, time.monotonic() - start)
            if ending.is_clone:
                self._set_state("standing down, because another device uses this identity")
                device.stopping.wait(CLONE_PAUSE_SECONDS)
            if reconnects.should_renew(ending, time.monotonic()) and not device.stopping.is_set():
                self._renew()
            device.stopping.wait(reconnects.delay())

    def _try_brokers(self) -> Ending:
        """Stay connected through the first broker on which the server answers, while that lasts."""
        journal, keystore = self._device.journal, self._device.keystore
        for url in brokers_to_try(keystore.trust.fleet.endpoints.brokers, journal.state.broker):
            conversation = Conversation(
                self.reporter, keystore.trust.fleet, self._timeout, self._reconnects.renew_after
            )
            connection = ServerConnection(self._device, conversation, url)
            try:
                connection.open()
            except EdgefleetError as error:
                self._set_state(f"offline. {error}")
                continue
            self._set_state(f"connected to {url}")
            connection.run()
            self._set_state("offline")
            if conversation.ending.answered:
                journal.change(partial(replace, broker=url), even_if_unsaved=True)
                return conversation.ending
        return Ending()

    def _renew(self) -> None:
        keystore = self._device.keystore
        identity, root = keystore.identity, keystore.trust.root
        try:
            renew(keystore, self._device.settings.proxy)
            self._reconnects.renewal_answered(time.monotonic())
        except (EdgefleetError, OSError) as error:
            log.debug("Could not renew the certificate: %s", error)
        if keystore.identity != identity:
            self._device.events.report("certificate_renewed", "The device has a new certificate.")
        if (keystore.identity, keystore.trust.root) != (identity, root):
            self._reconnects.reset()

    def _set_state(self, state: str) -> None:
        if state.split(".")[0] != self.state.split(".")[0]:
            log.info("The device is %s", state.rstrip(".") + ".")
        self.state = state
