"""Keeps a device connected: tries each broker, renews its certificate, and backs off."""

import logging
import time
from functools import partial

from msgspec.structs import replace

from edgefleet_agent.decisions.conversation import Conversation, Ending, Reporter
from edgefleet_agent.decisions.reconnects import CLONE_PAUSE_SECONDS, Reconnects, brokers_to_try
from edgefleet_agent.device import Device
from edgefleet_agent.doctor.checks import UNANSWERED
from edgefleet_agent.link.connection import Route, ServerConnection
from edgefleet_agent.link.enrolment import renew
from edgefleet_agent.link.remote_commands import RemoteCommands
from edgefleet_agent.link.sample_sender import SampleSender
from edgefleet_common.errors import EdgefleetError

log = logging.getLogger(__name__)

START_SECONDS = 5
STRIKES = 2  # Once may be an outage that ended between the two tries.


class Link:
    _conversation: Conversation | None  # While a broker lets it in.

    def __init__(self, device: Device) -> None:
        self._device, settings = device, device.settings.now
        self._timeout = settings.reply_timeout_seconds
        self._reconnects = Reconnects(self._timeout)
        self.reporter = Reporter(settings.heartbeat_seconds)
        self.commands = RemoteCommands(device, self.reporter)
        self.samples = SampleSender(device)
        self._strikes = 0  # Rounds in a row in which only the proxy from before the trial worked.
        self._state, self._conversation = "connecting", None
        if not device.keystore.is_whole:
            self._state = "its identity is damaged, so enrol it again"

    @property
    def state(self) -> str:
        keystore, conversation = self._device.keystore, self._conversation
        if keystore.is_whole and not keystore.identity.key:
            return f"offline, because its key is sealed. {keystore.vault.reason}"
        return UNANSWERED if conversation and not conversation.is_heard else self._state

    def ask_again(self) -> None:
        """Has `state` rest on a new answer, since the last may be a heartbeat old."""
        if conversation := self._conversation:
            conversation.doubt()
            self._device.wake_link.set()

    def run(self) -> None:
        device, reconnects = self._device, self._reconnects
        for name in device.journal.state.models:  # Answering comes first.
            device.model(name).supervisor.has_run.wait(START_SECONDS)
        while not device.keystore.identity.key:
            if device.stopping.wait(0.1):
                return
        self._device.hello()  # Probing takes seconds, which an open connection should not wait for.
        while not device.stopping.is_set():
            start, ending = time.monotonic(), self._try_routes()
            reconnects.ended(ending, time.monotonic() - start)
            if ending.is_clone:
                self._set_state("standing down, because another device uses this identity")
                device.stopping.wait(CLONE_PAUSE_SECONDS)
            if reconnects.should_renew(ending, time.monotonic()) and not device.stopping.is_set():
                self._renew()
            now = device.settings.now
            device.stopping.wait(reconnects.delay(now.heartbeat_seconds, metered=now.metered))

    def _try_routes(self) -> Ending:
        """Blames a proxy on trial only if the earlier route works: an outage is no evidence."""
        settings, tried = self._device.settings, self._device.settings.state
        route = Route(settings.now.proxy, partial(settings.end_trial, "proxy", tried))
        if (ending := self._try_brokers(route)).answered or "proxy" not in tried.on_trial:
            self._strikes = 0
            return ending
        is_last = self._strikes + 1 >= STRIKES

        def blame() -> None:
            if is_last:
                settings.end_trial("proxy", tried, "It cut the device off from the server.")

        ending = self._try_brokers(Route(settings.before_trial(tried, "proxy").proxy, blame))
        self._strikes = self._strikes + 1 if ending.answered else 0
        return ending

    def _try_brokers(self, route: Route) -> Ending:
        """Stay connected through the first broker on which the server answers, while that lasts."""
        journal, keystore = self._device.journal, self._device.keystore
        for url in brokers_to_try(keystore.trust.fleet.endpoints.brokers, journal.state.broker):
            conversation = Conversation(
                self.reporter, keystore.trust.fleet, self._timeout, self._reconnects.renew_after
            )
            connection = ServerConnection(
                self._device, conversation, self.commands, self.samples, url, route
            )
            try:
                connection.open()
            except EdgefleetError as error:
                self._set_state(f"offline. {error}")
                continue
            self._conversation = conversation
            try:
                connection.run(partial(self._set_state, f"connected to {url}"))
            finally:
                self._set_state("offline" if conversation.ending.answered else UNANSWERED)
                self._conversation = None
            if conversation.ending.answered:
                journal.change(partial(replace, broker=url), even_if_unsaved=True)
                return conversation.ending
        return Ending()

    def _renew(self) -> None:
        keystore = self._device.keystore
        identity, root = keystore.identity, keystore.trust.root
        try:
            renew(keystore, self._device.settings.now.proxy)
            self._reconnects.renewal_answered(time.monotonic())
        except (EdgefleetError, OSError) as error:
            log.debug("Could not renew the certificate: %s", error)
        if keystore.identity != identity:
            self._device.events.report("certificate_renewed", "The device has a new certificate.")
        if (keystore.identity, keystore.trust.root) != (identity, root):
            self._reconnects.reset()

    def _set_state(self, state: str) -> None:
        if state.split(".")[0] != self._state.split(".")[0]:
            log.info("The device is %s", state.rstrip(".") + ".")
        self._state = state
