"""What a running device is set to: its own configuration, and its server's settings over that."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from dataclasses import replace as replace_fields
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from edgefleet_agent.config import Config
from edgefleet_agent.decisions import settings_trial
from edgefleet_agent.decisions.settings_trial import SettingsState
from edgefleet_agent.logs import LogRing
from edgefleet_agent.serving.worker import Launcher, ProcessWorker
from edgefleet_agent.sharing import Sharing, names_of
from edgefleet_agent.state.events import Events
from edgefleet_agent.state.identity import Keystore
from edgefleet_agent.state.record import Record
from edgefleet_agent.state.sealing.tpm import NO_TPM, tpm_of_this_machine
from edgefleet_agent.state.sealing.vault import Vault
from edgefleet_common.encryption import DecryptionError
from edgefleet_common.errors import InputError
from edgefleet_ota.errors import RejectedError
from edgefleet_ota.formats import decode
from edgefleet_ota.messages import LocalSettings
from edgefleet_ota.settings.capture import Capture
from edgefleet_ota.settings.document import decrypt, verify_settings
from edgefleet_ota.settings.keys import Flat, by_part
from edgefleet_ota.settings.values import Camera, Output, read_values
from edgefleet_ota.trust.envelope import Envelope
from edgefleet_targets.capabilities import Capabilities
from edgefleet_targets.probe import probe
from edgefleet_targets.tasks import Tuning

log = logging.getLogger(__name__)

MEMORY_SHARE = 0.9  # Of the device's memory, for models.


@dataclass(frozen=True)
class Settings:
    """A device's settings at one moment, with the parts that a simulation replaces."""

    threads: int = 0
    heartbeat_seconds: float = 30
    bytes_per_second: int | None = None
    metered: bool = False
    proxy: str | None = None
    log_level: str = "info"
    cameras: dict[str, Camera] = field(default_factory=dict)
    picture_quotas: dict[str, int] = field(default_factory=dict)  # Also of cameras that are off.
    models: dict[str, Tuning] = field(default_factory=dict)
    outputs: dict[str, Output] = field(default_factory=dict)
    capture: dict[str, Capture] = field(default_factory=dict)

    given: Flat = field(default_factory=dict)  # By the configuration, of those above.
    hold: tuple[str, ...] = ()
    reply_timeout_seconds: float = 8  # Silence for this long means that a message was lost.
    memory_budget: int | None = None
    summaries: bool = True
    share_inputs: bool | None = None
    sharing: Sharing = field(default_factory=Sharing)
    allow_code: bool = False
    tpm: str = NO_TPM  # So no simulated device uses that of the machine which runs it.
    seal: bool = True
    seal_models: bool = False
    log_ring: LogRing | None = None  # Only for an agent that has a process to itself.
    launch: Launcher = ProcessWorker
    probe: Callable[[str | None], Capabilities] = probe
    sensor_root: Path = Path("/sys")

    @classmethod
    def of(cls, config: Config, log_ring: LogRing | None = None) -> "Settings":
        return cls(
            threads=config.threads,
            heartbeat_seconds=config.heartbeat_seconds,
            bytes_per_second=config.bytes_per_second,
            metered=config.metered,
            proxy=config.proxy,
            log_level=config.log_level,
            given=config.given,
            hold=config.hold,
            memory_budget=config.memory_budget_bytes,
            summaries=config.summaries,
            share_inputs=config.share_inputs,
            sharing=config.sharing,
            allow_code=config.allow_code,
            tpm=tpm_of_this_machine(),
            seal=config.seal,
            seal_models=config.seal_models,
            log_ring=log_ring,
        )

    def memory_for_workers(self) -> int:
        """The bytes that all workers together may use."""
        most = int(psutil.virtual_memory().total * MEMORY_SHARE)
        return min(self.memory_budget or most, most)

    def under(self, remote: Flat) -> "Settings":
        """These settings with the server's over them. Raises InputError if they do not fit."""
        values, changed = settings_trial.in_force(self.given, self.hold, remote)
        every_camera = read_values(self.given | changed).cameras
        has_pace = "heartbeat" in changed or "metered" in changed
        return replace_fields(
            self,
            threads=values.threads if "threads" in changed else self.threads,
            heartbeat_seconds=(values if has_pace else self).heartbeat_seconds,
            bytes_per_second=(values if "bandwidth" in changed else self).bytes_per_second,
            metered=values.metered if "metered" in changed else self.metered,
            proxy=(values.proxy or None) if "proxy" in changed else self.proxy,
            log_level=values.log_level if "log_level" in changed else self.log_level,
            cameras=values.cameras,
            picture_quotas={name: it.picture_bytes for name, it in every_camera.items()},
            models=values.models,
            outputs=values.outputs,
            capture=values.capture,
        )

    def under_what_fits(self, remote: Flat) -> "Settings":
        """Leaves out any part that no longer fits the local file, which may have been edited."""
        with suppress(InputError):
            return self.under(remote)
        kept: Flat = {}
        for part, values in by_part(remote).items():
            try:
                self.under(kept | values)
                kept |= values
            except InputError as error:
                log.warning("The server's %s is left out. %s", part, error)
        return self.under(kept)

    def under_record(self, state: SettingsState) -> "Settings":
        """A part that waits for the TPM is left out. The local file's would be another address."""
        found = self.under_what_fits(state.values)
        cameras, outputs = (state.withheld_from(it, self.hold) for it in ("cameras", "outputs"))
        return replace_fields(
            found,
            cameras={name: it for name, it in found.cameras.items() if name not in cameras},
            outputs={name: it for name, it in found.outputs.items() if name not in outputs},
        )

    def described(self) -> LocalSettings:
        """What the server may know of the configuration."""
        given = settings_trial.without_secrets(self.given)
        return LocalSettings(given, self.hold, sharing_limits=names_of([self.sharing]))


def settings_record(folder: Path) -> Record[SettingsState]:
    return Record(folder / "settings.json", SettingsState)


def with_secrets(saved: SettingsState, vault: Vault) -> SettingsState:
    """The whole record, if the vault is open."""
    if not (saved.sealed and vault.is_open):
        return saved
    try:
        return decode(vault.from_store(saved.sealed), SettingsState, "settings")
    except (DecryptionError, RejectedError):
        return replace(saved, sealed=None, withheld=(), serial=(0, 0))  # So they come again.


class LiveSettings:
    """Keeps the server's settings, and their trials. `now` is replaced, so readers need no lock."""

    def __init__(
        self,
        folder: Path,
        local: Settings,
        keystore: Keystore,
        events: Events,
        on_change: Callable[[], None],
    ) -> None:
        self.local = self.now = local
        self._keystore, self._events, self._on_change = keystore, events, on_change
        self._record = settings_record(folder)
        self._lock, self._is_unsaved = threading.RLock(), False
        self.state = SettingsState(device=keystore.identity.device)
        self.are_known = False  # Otherwise the server's may have been lost, and are yet to come.
        with suppress(RejectedError):  # A later agent wrote it. The server will send them again.
            saved = self._record.load(repair=True)
            if saved and (saved.device == self.state.device or not keystore.is_whole):
                self.state, self.are_known = saved, saved.sealed is None
            self._is_unsaved = saved is None
        self.flush()  # Reserves room for the first settings, before the disk can fill.
        self._put_in_force()

    @property
    def is_locked(self) -> bool:
        """Whether the parts with passwords are left out, until the TPM answers."""
        return self.state.sealed is not None

    def unlock(self) -> None:
        with self._lock:
            if self.is_locked:
                self._put_in_force(with_secrets(self.state, self._keystore.vault))
                self.are_known = not self.is_locked

    def convert(self) -> None:
        with self._lock:
            self._record.save_and_erase(self._as_stored())

    def accept(self, envelope: Envelope, is_at_risk: Callable[[str], bool]) -> None:
        """Verify settings and put them in force. Older ones than it has change nothing."""
        identity, fleet = self._keystore.identity, self._keystore.trust.fleet
        document = verify_settings(envelope, fleet, identity.device)
        secrets = decrypt(document.secrets, identity.key)
        with self._lock:
            self.unlock()
            before = self.state
            self._change(
                settings_trial.received(before, document, secrets, self.local.under, is_at_risk)
            )
            self.are_known = True
            for part, it in self.state.refused.items():
                if it != before.refused.get(part):
                    self._events.report("settings_refused", f"Refused {part}. {it.reason}")
        if document.serial > before.serial:
            log.info("It has new settings.")

    def end_trial(self, part: str, tried: SettingsState, fault: str | None = None) -> None:
        """Keep a part, or with a fault go back from it, unless it has changed since `tried`."""
        with self._lock:
            state = self.state
            if part not in state.on_trial or state.parts.get(part) != tried.parts.get(part):
                return
            if fault is None:
                self._change(settings_trial.passed(state, part))
                return
            self._change(settings_trial.went_back(state, part, fault))
        self._events.report("settings_rolled_back", f"Went back to its earlier {part}. {fault}")

    def blame_threads(self, fault: str) -> None:
        """Go back from the server's latest change of `threads`, even if it has passed its trial."""
        with self._lock:
            self.state = settings_trial.threads_doubted(self.state)
            self.end_trial("threads", self.state, fault)

    def before_trial(self, state: SettingsState, part: str) -> Settings:
        return self.local.under_what_fits(settings_trial.went_back(state, part, "").values)

    def wipe(self) -> bool:
        """Delete the settings with their secrets. True once the disk no longer holds them."""
        with self._lock:
            # In memory only, so that the server can still be told.
            self.local = replace_fields(self.local, proxy=self.now.proxy)
            self._change(SettingsState(device=self.state.device, serial=self.state.serial))
            return self.flush()

    def flush(self) -> bool:
        """Save what the disk refused before. True if it now holds the settings in force."""
        with self._lock, suppress(OSError):
            if self._is_unsaved:
                self._record.save(self._as_stored())
                self._is_unsaved = False
        return not self._is_unsaved

    def _as_stored(self) -> SettingsState:
        state, vault = self.state, self._keystore.vault
        if self.is_locked or not vault.is_sealing:
            return state
        if (public := settings_trial.public_parts(state)) == state:
            return state
        return replace(public, sealed=vault.to_store(msgspec.json.encode(state)))

    def _change(self, state: SettingsState) -> None:
        """In force even with a full disk, because it may be the way back from a bad one."""
        if state != self.state:
            self._put_in_force(state)
            self._is_unsaved = True
            self.flush()
            self._on_change()

    def _put_in_force(self, state: SettingsState | None = None) -> None:
        state, before = state or self.state, self.now
        self.now = self.local.under_record(state)  # First, so that no trial judges the old values.
        self.state = state
        if self.now.log_level != before.log_level:
            logging.getLogger("edgefleet_agent").setLevel(self.now.log_level.upper())
