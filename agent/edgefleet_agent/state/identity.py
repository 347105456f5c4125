"""Who this device is, and whom it trusts."""

import threading
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgefleet_agent.state.record import Record
from edgefleet_agent.state.sealing.tpm import NO_TPM
from edgefleet_agent.state.sealing.vault import Vault
from edgefleet_common.errors import InputError
from edgefleet_ota.formats import FORMAT
from edgefleet_ota.trust.client import Trust


class Identity(msgspec.Struct, frozen=True, kw_only=True):
    """Only the key is sealed, so any agent can read this record without a TPM."""

    format: int = FORMAT
    name: str
    labels: dict[str, str]
    key: str  # P-256, as PEM. It never leaves the device.
    sealed_key: bytes | None = None  # With this, `key` is empty on the disk.
    device: str = ""  # Empty until the server has answered.
    certificate: str = ""
    share_inputs: bool = False  # As `enroll` was told. The configuration overrides it.


def identity_record(folder: Path) -> Record[Identity]:
    return Record(folder / "identity.json", Identity)


def trust_record(folder: Path) -> Record[Trust]:
    return Record(folder / "trust.json", Trust)


def is_enrolled(folder: Path) -> bool:
    identity = identity_record(folder).load()
    return bool(identity and identity.device and trust_record(folder).load())


def vault_of(folder: Path, tpm: str = NO_TPM, *, is_wanted: bool = True) -> Vault:
    """If the record of its key has gone, it is lost, and no new key hides that."""
    vault = Vault(folder, tpm, is_wanted=is_wanted)
    if not vault.has_key and (identity := identity_record(folder).load()):
        vault.has_key = identity.sealed_key is not None
    return vault


def with_key(identity: Identity, vault: Vault) -> Identity:
    if identity.key or not identity.sealed_key:
        return identity
    return replace(identity, key=vault.from_store(identity.sealed_key).decode())


def as_stored(identity: Identity, vault: Vault) -> Identity:
    identity = with_key(identity, vault)
    if vault.is_sealing:
        return replace(identity, key="", sealed_key=vault.to_store(identity.key.encode()))
    return replace(identity, sealed_key=None)


class NotEnrolledError(InputError):
    code = "not_enrolled"

    def __init__(self, folder: Path) -> None:
        super().__init__(f"{folder} holds no enrolled device. Run `edgefleet-agent enroll` first.")


class Keystore:
    """An enrolled device's identity and trusted metadata."""

    def __init__(self, folder: Path, vault: Vault | None = None, *, required: bool) -> None:
        """Unless they are `required`, a device that has lost them still serves its models."""
        self._folder, self.vault = folder, vault or Vault(folder)
        self._identity_record, self._trust_record = identity_record(folder), trust_record(folder)
        identity, trust = (
            self._identity_record.load(repair=True),
            self._trust_record.load(repair=True),
        )
        self.is_whole = bool(identity and identity.device and trust)
        self.identity = identity or Identity(name="This device", labels={}, key="")
        self.trust = trust or Trust("")
        self._lock = threading.Lock()
        if required and not self.is_whole:
            raise NotEnrolledError(folder)

    def require(self) -> None:
        """Raises unless `identity.key` can be used."""
        if not self.is_whole:
            raise NotEnrolledError(self._folder)
        if not self.identity.key:
            self.vault.wait()
            self.unlock()

    def unlock(self) -> None:
        with self._lock:
            self.identity = with_key(self.identity, self.vault)

    def convert(self) -> None:
        with self._lock:
            if self.is_whole:
                stored = as_stored(self.identity, self.vault)
                self._identity_record.save_and_erase(stored)
                self.identity = with_key(stored, self.vault)

    def update_trust(self, steps: Callable[[Trust], Iterable[Trust]]) -> Trust:
        """Stores each trust that `steps` yields, and returns the last.

        `steps` may use the network, so it runs unlocked, and again if another thread was first.
        """
        while True:
            held = self.trust
            for after in steps(held):
                with self._lock:
                    if self.trust is not held:
                        break
                    if after != held:
                        self._trust_record.save(after)
                        self.trust = held = after
            else:
                return held

    def set_certificate(self, certificate: str) -> None:
        with self._lock:
            if certificate != self.identity.certificate:
                # In memory first: a device with a full disk must still connect, and say so.
                self.identity = replace(self.identity, certificate=certificate)
                self._identity_record.save(as_stored(self.identity, self.vault))
