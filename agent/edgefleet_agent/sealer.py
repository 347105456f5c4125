"""Gets the data key from the TPM, however late, and seals what a device has stored in the clear."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from edgefleet_agent.config import Config
from edgefleet_agent.decisions.device_state import State
from edgefleet_agent.decisions.retries import Retries
from edgefleet_agent.selfupdate.updater import AgentUpdater
from edgefleet_agent.state.events import Events
from edgefleet_agent.state.identity import Keystore, vault_of
from edgefleet_agent.state.journal import Journal, state_record
from edgefleet_agent.state.sealing import files, protection
from edgefleet_agent.state.sealing.models import SealedModels
from edgefleet_agent.state.sealing.tpm import NoAnswerError, tpm_of_this_machine
from edgefleet_agent.state.sealing.vault import PATIENCE_SECONDS, Vault
from edgefleet_agent.state.slots import Slots
from edgefleet_agent.threads import StopFlag
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.errors import TamperedError
from edgefleet_ota.messages import Protection

log = logging.getLogger(__name__)

LONGEST_PAUSE_SECONDS = 30


class Store(Protocol):
    def convert(self) -> None:
        """Rewrites its secrets in the form that the vault asks for, and leaves no other copy."""


class Sealer:
    def __init__(
        self,
        folder: Path,
        journal: Journal,
        keystore: Keystore,
        slots: Slots,
        updater: AgentUpdater,
        stores: Sequence[Store],
        events: Events,
        stopping: StopFlag,
        on_open: Callable[[], None],
    ) -> None:
        self._folder, self._journal, self._keystore, self._slots = folder, journal, keystore, slots
        self._updater, self._stores, self._events = updater, (keystore, *stores), events
        self._stopping, self._on_open, self._vault = stopping, on_open, slots.sealed.vault
        self._retries = Retries(LONGEST_PAUSE_SECONDS)
        self._fault: str | None = None
        self._reported: str | None = None  # The state in which it was last said to be closed.
        self._needed_at = -1  # The count of conversions at which a model last needed the key.
        self._releases: tuple[object, list[str]] = None, []

    def unlock(self) -> None:
        """One try, which takes as long as the TPM does."""
        if self._vault.has_key and not self._vault.is_open:
            self._vault.unlock(self._check)
            if self._vault.is_open:
                self._on_open()

    def run_once(self) -> None:
        vault = self._vault
        if not self._retries.is_due(time.monotonic()):
            return
        try:
            self.unlock()
            self._forget_if_unused()
            self._report()
            self._begin()
            if vault.is_open and self._is_conversion_due():
                self._convert()
            self._fault = None
        except (EdgefleetError, OSError) as error:
            self._stopping.check()
            self._fault = f"Sealing has not finished. {error}"
            log.warning("%s", self._fault)
        if self._fault or vault.fault:
            self._retries.add_failure(time.monotonic())

    def protection(self) -> Protection:
        may_begin = self._vault.has_key or not self._is_wanted() or self._updater.all_can_unseal()
        fault = self._fault or next(iter(self._slots.conversion_faults.values()), None)
        return protection.describe(
            self._slots.sealed, self._sealed_releases(), may_begin=may_begin, fault=fault
        )

    def _check(self) -> None:
        self._stopping.check()
        if self._vault.is_overdue:
            self._report()

    def _report(self) -> None:
        """The server hears of it once the device can connect again."""
        vault = self._vault
        if vault.has_key and not vault.is_open:
            if (now := self.protection()).state != self._reported:
                self._reported = now.state
                self._events.report(f"tpm_{now.state}", now.detail)
        elif self._reported:
            self._reported = None
            self._events.report("tpm_back", "The TPM has answered. Its sealed data can be read.")

    def _is_wanted(self) -> bool:
        return self._vault.is_wanted and self._vault.tpm.is_present

    def _forget_if_unused(self) -> None:
        """After `seal = false`. A model that must stay sealed keeps the key, unless it is lost."""
        vault, conversions = self._vault, self._slots.sealed.conversions
        if not vault.is_plain or self._keystore.identity.sealed_key or self._updater.is_busy:
            return
        may_be_unused = not vault.is_wanted and conversions != self._needed_at
        if vault.is_lost or (may_be_unused and not self._slots.has_sealed_models()):
            vault.forget()
            self._reported = None
            self._on_open()
        self._needed_at = conversions

    def _begin(self) -> None:
        """Makes the key, but only while every agent that may run next could use it."""
        vault, updater = self._vault, self._updater

        def is_safe() -> bool:
            return not updater.is_busy and updater.all_can_unseal()

        if vault.has_key or not (self._keystore.is_whole and self._is_wanted() and is_safe()):
            return
        if new := vault.new_key(self._stopping.check):
            self._journal.atomically(lambda: vault.adopt(*new) if is_safe() else None)
            self._on_open()
        elif not self._retries.has_failed():
            self._events.report("not_sealed", self.protection().detail)

    def _is_conversion_due(self) -> bool:
        vault = self._vault
        is_done = vault.stored is not None and vault.stored.is_all_sealed == vault.is_sealing
        is_sealed = self._keystore.identity.sealed_key is not None
        return not (is_done and is_sealed == vault.is_sealing) and not self._updater.is_busy

    def _convert(self) -> None:
        vault = self._vault
        vault.note_converted(None)
        for store in self._stores:
            store.convert()
        for path in self._folder.glob("*.damaged"):
            with suppress(TamperedError):  # An earlier key sealed it.
                files.convert(path, vault, sealed=vault.is_sealing)
        self._updater.delete_copies()
        vault.note_converted(vault.is_sealing)
        if vault.is_sealing:
            self._events.report("sealed", "Its identity, secrets and samples are now sealed.")

    def _sealed_releases(self) -> list[str]:
        """From memory unless something has changed, because each status asks."""
        state = self._journal.state if self._vault.has_key else State()
        current = [it.current for it in state.models.values()]
        if self._releases[0] != (subject := (current, self._slots.sealed.conversions)):
            self._releases = subject, sealed_releases(self._slots, state)
        return self._releases[1]


def sealed_releases(slots: Slots, state: State) -> list[str]:
    """The current releases whose models are sealed, as NAME:VERSION."""
    current = {name: it.current for name, it in state.models.items() if it.current}
    found = []
    for name, installed in sorted(current.items()):
        with suppress(EdgefleetError, OSError):
            artifact = slots.artifact(name, installed)
            if slots.sealed.sealed_files(artifact) == {*artifact.manifest.private_files}:
                found.append(f"{name}:{installed.version}")
    return found


def examine_sealing(config: Config) -> tuple[Vault, Protection]:
    """Asks the TPM where no agent runs. It writes nothing."""
    folder = config.folder
    vault = vault_of(folder, tpm_of_this_machine(), is_wanted=config.seal)

    def check() -> None:
        if vault.is_overdue:
            raise NoAnswerError(f"The TPM gave no answer within {PATIENCE_SECONDS} s.")

    if vault.has_key:
        vault.unlock(check)
    elif vault.is_wanted and vault.tpm.is_present:
        vault.new_key(check)
    sealed = SealedModels(folder, vault, seals_all=config.seal_models)
    releases = sealed_releases(Slots(folder, sealed), state_record(folder).load() or State())
    return vault, protection.describe(sealed, releases)
