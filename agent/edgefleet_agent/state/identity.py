"""Who this device is, and whom it trusts."""

import threading
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from edgefleet_agent.state.record import Record
from edgefleet_common.errors import InputError
from edgefleet_ota.formats import FORMAT
from edgefleet_ota.trust.client import Trust


class Identity(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    name: str
    labels: dict[str, str]
    key: str  # P-256, as PEM. It never leaves the device.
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


class NotEnrolledError(InputError):
    code = "not_enrolled"

    def __init__(self, folder: Path) -> None:
        super().__init__(f"{folder} holds no enrolled device. Run `edgefleet-agent enroll` first.")


class Keystore:
    """An enrolled device's identity and trusted metadata."""

    def __init__(self, folder: Path, *, required: bool) -> None:
        """Unless they are `required`, a device that has lost them still serves its models."""
        self._folder = folder
        self._identity_record, self._trust_record = identity_record(folder), trust_record(folder)
        identity, trust = (
            self._identity_record.load(repair=True),
            self._trust_record.load(repair=True),
        )
        self.is_whole = bool(identity and identity.device and trust)
        self.identity = identity or Identity(name="This device", labels={}, key="")
        self.trust = trust or Trust("")
        self._lock = threading.Lock()
        if required:
            self.require()

    def require(self) -> None:
        if not self.is_whole:
            raise NotEnrolledError(self._folder)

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
        if certificate != self.identity.certificate:
            # In memory first: a device with a full disk must still be able to connect and say so.
            self.identity = msgspec.structs.replace(self.identity, certificate=certificate)
            self._identity_record.save(self.identity)
