"""A light device's settings. It takes them as an agent does, and puts none on trial."""

from pathlib import Path

import msgspec

from edgefleet_agent.decisions import settings_trial
from edgefleet_agent.decisions.settings_trial import SettingsState
from edgefleet_agent.settings import Settings
from edgefleet_agent.state.identity import Keystore
from edgefleet_ota.formats import decode
from edgefleet_ota.settings.document import decrypt, verify_settings
from edgefleet_ota.trust.envelope import Envelope

FILE = "light-settings.json"


class LightSettings:
    def __init__(self, folder: Path, heartbeat_seconds: float) -> None:
        self._path, self._local = folder / FILE, Settings(heartbeat_seconds=heartbeat_seconds)
        saved = self._path.read_bytes() if self._path.exists() else b"{}"
        self._take(decode(saved, SettingsState, FILE))

    def accept(self, envelope: Envelope, keystore: Keystore) -> None:
        document = verify_settings(envelope, keystore.trust.fleet, keystore.identity.device)
        secrets = decrypt(document.secrets, keystore.identity.key)
        check = self._local.under
        self._take(settings_trial.received(self._state, document, secrets, check, lambda _: False))
        self._path.write_bytes(msgspec.json.encode(self._state))

    def _take(self, state: SettingsState) -> None:
        self._state, self.status = state, settings_trial.status_of(state)
        self.heartbeat_seconds = self._local.under(state.values).heartbeat_seconds
