"""Keeps a device connected: tries each broker, renews its certificate, and backs off."""

import logging
import time
from functools import partial

from msgspec.structs import replace

from edgefleet_agent.device import Device
from edgefleet_agent.link.conversation import Conversation, Ending
from edgefleet_agent.link.enrolment import renew
from edgefleet_agent.link.reporter import Reporter
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.mqtt import retry_delay

log = logging.getLogger(__name__)

START_SECONDS = 5
STAND_DOWN_SECONDS = 6 * 3600
RENEW_AGAIN_SECONDS = 3600
FAILURES_BEFORE_ASKING = 5
PATIENCES_BETWEEN = 40  # About five minutes.
STABLE_SECONDS = 10  # A connection that ends sooner does not reset the back-off.


class Link:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._failures = 0
        self._renew_after = self._ask_after = 0.0
        self.reporter = Reporter(device)
        self.state = "connecting"

    def run(self) -> None:
        device = self._device
        for name in device.journal.state.models:  # Answering comes first.
            device.model(name).supervisor.has_run.wait(START_SECONDS)
        self._device.hello()  # Probing takes seconds, which an open connection should not wait for.
        while not device.stopping.is_set():
            start, ending = time.monotonic(), self._converse()
            stable = ending.answered and time.monotonic() - start > STABLE_SECONDS
            self._failures = 0 if stable else self._failures + 1
            if ending.stand_down:
                self._say("standing down, because another device uses this identity")
                device.stopping.wait(STAND_DOWN_SECONDS)
            if ending.renew:  # If only the broker can be reached, stay on it for a while.
                self._renew_after = time.monotonic() + RENEW_AGAIN_SECONDS
            if (ending.renew or self._is_stranded(ending)) and self._renew():
                self._failures = 0
            # On a metered link, a handshake every minute would cost megabytes a day.
            longest = (
                max(60, 2 * device.settings.heartbeat_seconds) if device.settings.metered else 60
            )
            device.stopping.wait(
                retry_delay(self._failures, device.settings.reply_timeout_seconds / 8, longest)
            )

    def _converse(self) -> Ending:
        journal = self._device.journal
        listed = self._device.keystore.trust.fleet.endpoints.brokers
        last = journal.state.broker  # Behind a firewall, the others would each time out first.
        for url in dict.fromkeys(filter(None, (last if last in listed else None, *listed, last))):
            conversation = Conversation(self._device, self.reporter, url, self._renew_after)
            try:
                conversation.open()
            except EdgefleetError as error:
                self._say(f"offline. {error}")
                continue
            self._say(f"connected to {url}")
            ending = conversation.hold()
            self._say("offline")
            if ending.answered:
                journal.change(partial(replace, broker=url), even_if_unsaved=True)
                return ending
        return Ending()

    def _is_stranded(self, ending: Ending) -> bool:
        """A broker that refuses an expired certificate looks like one that is down.

        One that only restarts must not send its whole fleet to the enrolment port.
        """
        tried = not ending.answered and self._failures >= FAILURES_BEFORE_ASKING
        return tried and time.monotonic() >= self._ask_after

    def _renew(self) -> bool:
        """True if it changed anything, so that connecting is worth another try at once."""
        if (device := self._device).stopping.is_set():
            return False
        keystore = self._device.keystore
        before = keystore.identity, keystore.trust.root
        try:
            renew(keystore, device.settings.proxy)
            self._ask_after = (
                time.monotonic() + PATIENCES_BETWEEN * device.settings.reply_timeout_seconds
            )
        except (EdgefleetError, OSError) as error:
            log.debug("Could not renew the certificate: %s", error)
        if keystore.identity != before[0]:
            device.events.report("certificate_renewed", "The device has a new certificate.")
        return before != (keystore.identity, keystore.trust.root)

    def _say(self, state: str) -> None:
        if state.split(".")[0] != self.state.split(".")[0]:
            log.info("The device is %s", state.rstrip(".") + ".")
        self.state = state
