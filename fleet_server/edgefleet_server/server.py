"""The whole server in one process: API, dashboard, enrolment, broker, gateway and housekeeping."""

import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from edgefleet_common.durable import make_folder
from edgefleet_common.errors import EdgefleetError
from edgefleet_common.listen import is_loopback, listen
from edgefleet_common.lock import owning, taking_turns
from edgefleet_server.alerting.webhook_sender import WebhookSender
from edgefleet_server.api.app import operator_app, serving
from edgefleet_server.api.common import Context
from edgefleet_server.api.enrolment import enrolment_app
from edgefleet_server.dashboard.app import dashboard_app
from edgefleet_server.device_settings import waves
from edgefleet_server.errors import StoreError
from edgefleet_server.fleet import Fleet
from edgefleet_server.governance import access
from edgefleet_server.maintenance import encrypting, store_locations
from edgefleet_server.maintenance.housekeeping import Housekeeping
from edgefleet_server.maintenance.trust_sync import TrustSync
from edgefleet_server.monitoring.server_alerts import watch_server
from edgefleet_server.mqtt.broker import Broker
from edgefleet_server.mqtt.gateway import Gateway
from edgefleet_server.replicas import NumberedReplica, Replica
from edgefleet_server.rollouts.driver import Driver
from edgefleet_server.settings import (
    MANAGED_BROKERS,
    Settings,
    load_settings,
    save_settings,
)
from edgefleet_server.store.timekeeper import Clock
from edgefleet_server.trust.tls_files import TlsFiles

log = logging.getLogger(__name__)

TIDY_SECONDS = 300
BROKER_START_SECONDS = 30


class Server:
    def __init__(self, fleet: Fleet, settings: Settings) -> None:
        self.fleet, self.settings = fleet, settings
        self.tls = TlsFiles.of(fleet.folder)
        self.broker = Broker(fleet.folder, settings)
        self.replica = NumberedReplica(fleet.database, settings) if settings.replicas else Replica()
        self._news = threading.Event()
        self._stopping = threading.Event()
        self.gateway = Gateway(fleet, settings.broker_url, self.tls, self.replica, self._news.set)
        self._trust_sync = TrustSync(fleet, settings, self.broker, self.gateway)
        self._driver = Driver(fleet, self._stopping)
        self.housekeeping = Housekeeping(fleet, self._stopping)
        self._tidied = fleet.clock()

    def start(self, stack: ExitStack, api: socket.socket, enrolment: socket.socket) -> None:
        fleet = self.fleet
        stack.enter_context(closing(self.replica)).keep_locks()
        if self.replica.leads:
            self.housekeeping.save_time()  # First, so that the next start can judge this clock.
        stack.callback(self._save_time_at_the_end)
        self.housekeeping.correct_dates()
        with fleet.write() as work:
            access.ensure_admin_token(work, fleet.folder)
        if not self.settings.replicas:
            fleet.blobs.drop_drafts(math.inf)
        self.renew_trust()
        stack.enter_context(closing(self.broker)).start()
        self.gateway.start()
        stack.callback(self.gateway.close)
        fleet.notify = self.gateway.notify
        if self.broker.kind != "external" and not self.gateway.connected.wait(BROKER_START_SECONDS):
            raise EdgefleetError(f"The broker did not start. See {self.broker.log}.")

        self._serve(stack, api, enrolment)
        sender = stack.enter_context(closing(WebhookSender(fleet, self._stopping)))
        for name, work_of, wake in (
            ("watch", self._watch, self._stopping),
            ("clock", self._keep_time, self._stopping),
            ("rollouts", self._if_leading(self._advance), self._news),
            ("orders", self._reach_online, fleet.sweep_begun),
            ("settings", self._if_leading(partial(waves.run_once, fleet)), self._stopping),
            ("housekeeping", self._if_leading(self._tidy_when_due), self._stopping),
            ("webhooks", self._if_leading(sender.run_once), self._stopping),
        ):
            thread = threading.Thread(target=self._repeat, args=(work_of, wake), name=name)
            thread.start()
            stack.callback(thread.join)
        stack.callback(self._news.set)
        stack.callback(fleet.sweep_begun.set)
        stack.callback(self._stopping.set)

    def _serve(self, stack: ExitStack, api: socket.socket, enrolment: socket.socket) -> None:
        settings, https, telemetry = self.settings, self._trust_sync.https, None
        if settings.otlp_endpoint:
            from edgefleet_server.monitoring.open_telemetry import exporting  # An extra.

            telemetry = stack.enter_context(exporting(self.fleet, settings.otlp_endpoint))
        context = Context(self.fleet, settings, self._trust_sync.apply, self.gateway)
        api_tls = None if is_loopback(settings.bind) else https
        stack.enter_context(serving(enrolment_app(context), enrolment, https))
        stack.enter_context(
            serving(operator_app(context, dashboard_app(), telemetry), api, api_tls)
        )

    def renew_trust(self) -> None:
        self._trust_sync.renew()

    def _keep_time(self) -> None:
        self.housekeeping.correct_dates()
        if self.replica.leads:
            self.housekeeping.save_time_if_due()
            watch_server(self.fleet)

    def _save_time_at_the_end(self) -> None:
        if self.replica.leads:
            with suppress(StoreError):
                self.housekeeping.save_time()

    def _watch(self) -> None:
        self.replica.keep_locks()
        self._trust_sync.watch()

    def _if_leading(self, work: Callable[[], None]) -> Callable[[], None]:
        return lambda: work() if self.replica.leads else self._news.clear()

    def _advance(self) -> None:
        self._news.clear()
        self._driver.run_once()

    def _reach_online(self) -> None:
        self.fleet.sweep_begun.clear()
        if self.replica.leads:
            self._driver.reach_online()

    def _tidy_when_due(self) -> None:
        if abs(self.fleet.clock() - self._tidied) > TIDY_SECONDS:
            self._tidied = self.fleet.clock()
            self.renew_trust()
            self.housekeeping.tidy()

    def _repeat(self, work: Callable[[], None], wake: threading.Event) -> None:
        while not self._stopping.is_set():
            try:
                work()
            except StoreError as error:
                log.warning("%s", error)
                self._stopping.wait(2)
            except Exception:
                log.exception(
                    "The server's %s failed, and will try again.", threading.current_thread().name
                )
                self._stopping.wait(5)
            if not self._stopping.is_set():
                wake.wait(1)


@contextmanager
def running(
    folder: Path, clock: Clock = time.time, passphrase: str | None = None, **changes: Any
) -> Iterator[Server]:
    """Runs a server until the block ends.

    `changes` are to the saved Settings. A port of 0 takes a free one, which is then kept.
    With a passphrase, a server that is not encrypted yet becomes so.
    """
    make_folder(folder, 0o700)
    with ExitStack() as stack, ExitStack() as starting:
        starting.enter_context(taking_turns(folder / store_locations.STARTING_FILE))
        vault = encrypting.unlock_or_encrypt(folder, passphrase, changes)
        settings = load_settings(folder, changes, vault)
        stack.enter_context(owning(folder, "server", shared=settings.replicas))
        api = stack.enter_context(listen(settings.bind, settings.port))
        enrolment = stack.enter_context(listen(settings.device_bind, settings.enroll_port))
        ports = {"port": api.getsockname()[1], "enroll_port": enrolment.getsockname()[1]}
        ports |= _broker_ports(settings) if settings.broker in MANAGED_BROKERS else {}
        settings = replace(settings, **ports)
        store_locations.keep_private(folder)
        fleet = stack.enter_context(closing(Fleet(folder, settings, clock, vault)))
        fleet.keys.read_all()  # So that one which is damaged or swapped is found now.
        server = Server(fleet, settings)
        store_locations.open_or_create(fleet, load_settings(folder, {}, vault), settings)
        save_settings(folder, settings, vault)
        server.start(stack, api, enrolment)
        starting.close()
        yield server


def _broker_ports(settings: Settings) -> dict[str, int]:
    """Tries the broker's ports, so that one that is taken gets a clear message."""
    wanted = {"mqtt_port": settings.mqtt_port, "websocket_port": settings.websocket_port}
    with ExitStack() as stack:
        return {
            name: stack.enter_context(listen(settings.device_bind, port)).getsockname()[1]
            for name, port in wanted.items()
            if port is not None
        }
