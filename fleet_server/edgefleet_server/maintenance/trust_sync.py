"""Keeps the broker's rules, the TLS files and the HTTPS ports in line with the database."""

import ssl
from typing import NamedTuple

from edgefleet_common.lock import taking_turns
from edgefleet_server.devices import inventory
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.monitoring import device_alerts
from edgefleet_server.mqtt.broker import Broker
from edgefleet_server.mqtt.gateway import Gateway
from edgefleet_server.settings import Settings, load_settings
from edgefleet_server.store.bulk import slices
from edgefleet_server.trust import renewal, repository
from edgefleet_server.trust.tls_files import TlsFiles

LOCK_FILE = ".enforcing"


class _Applied(NamedTuple):
    blocked: list[str]
    root_version: int
    certificate_written: int


class TrustSync:
    def __init__(self, fleet: Fleet, settings: Settings, broker: Broker, gateway: Gateway) -> None:
        self._fleet, self._own_settings = fleet, settings
        self._broker, self._gateway = broker, gateway
        self._tls = TlsFiles.of(fleet.folder)
        self._applied: _Applied | None = None
        self.https = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

    def renew(self) -> None:
        with self._fleet.write() as work:
            renewal.renew(work, self._settings().endpoints)
        self.apply()

    def apply(self) -> None:
        with taking_turns(self._fleet.folder / LOCK_FILE):  # With other threads and replicas.
            with self._fleet.read() as work:  # The list may be as long as the fleet.
                blocked = inventory.blocked_ids(work)
            if not self._applied or blocked != self._applied.blocked:
                self._gateway.blocked = frozenset(blocked)
                self._broker.block(blocked)
            with self._fleet.write() as work:  # So that no rotation takes the CA's key away.
                renewed = self._tls.refresh(work, self._settings())
                self._applied = self._to_apply(work, blocked)
            self.https.load_cert_chain(self._tls.server)
            if renewed:
                self._broker.restart()

    def watch(self) -> None:
        """Mutes devices that flood, and applies mutes that ended and other replicas' changes."""
        flooding = self._gateway.flooding.copy()
        for some in slices(flooding, device_alerts.DEVICES_AT_ONCE):
            with self._fleet.write() as work:
                for device in inventory.load(work, some):
                    device_alerts.mute(work, device)
        with self._fleet.read() as work:
            changed = self._to_apply(work, inventory.blocked_ids(work)) != self._applied
        if changed:
            self.apply()
        self._gateway.flooding -= flooding

    def _to_apply(self, work: Work, blocked: list[str]) -> _Applied:
        root, written = repository.trust(work).root_version, self._tls.server.stat().st_mtime_ns
        return _Applied(blocked, root, written)

    def _settings(self) -> Settings:
        """Returns the settings of the replica that started last, so that replicas agree."""
        own = self._own_settings
        return load_settings(self._fleet.folder, {}, self._fleet.vault) if own.replicas else own
