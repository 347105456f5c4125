"""A device's data key: on the disk as its TPM sealed it, and in memory once that has answered."""

import errno
import threading
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgefleet_agent.shortage import ShortageError
from edgefleet_agent.state.record import Record
from edgefleet_agent.state.sealing.tpm import NO_TPM, ForeignKeyError, SealedKey, Tpm, TpmError
from edgefleet_agent.threads import Check
from edgefleet_common import encryption
from edgefleet_ota.formats import FORMAT

PATIENCE_SECONDS = 10  # After a start, what is sealed waits this long for the TPM.


class LockedError(ShortageError):
    """The data key is not at hand. Like any shortage, that says nothing about a file or a model."""

    code = "sealed"

    def __init__(self, reason: str) -> None:
        super().__init__(errno.ENOKEY, reason)

    def __str__(self) -> str:
        return str(self.strerror)


class StoredKey(msgspec.Struct, frozen=True):
    key: SealedKey
    # Whether every secret and sample is sealed, or every one plain. None during a conversion.
    is_all_sealed: bool | None = None
    format: int = FORMAT


def key_record(folder: Path) -> Record[StoredKey]:
    return Record(folder / "sealing.json", StoredKey)


class Vault:
    def __init__(self, folder: Path, tpm: str = NO_TPM, *, is_wanted: bool = True) -> None:
        """Reads the sealed key, and leaves the TPM alone until `unlock` or `create`."""
        self.tpm, self.is_wanted = Tpm(tpm), is_wanted
        self._record = key_record(folder)
        self.stored = self._record.load()
        self.has_key = self.stored is not None or self._record.exists
        self.fault: TpmError | None = None  # Of the last try.
        self._key: bytes | None = None
        self._has_tried = threading.Event()
        self._patient_until = time.monotonic() + PATIENCE_SECONDS

    @property
    def is_open(self) -> bool:
        return self._key is not None

    @property
    def is_sealing(self) -> bool:
        """Whether secrets and samples are to be written sealed."""
        return self.has_key and self.is_wanted and (self.is_open or not self.is_plain)

    @property
    def is_plain(self) -> bool:
        """Whether every secret and sample was made plain again. Only models can need the key."""
        return self.stored is not None and self.stored.is_all_sealed is False

    @property
    def is_lost(self) -> bool:
        return isinstance(self.fault, ForeignKeyError)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._patient_until

    @property
    def is_expected(self) -> bool:
        """Whether the key is at hand, or worth a short wait."""
        return self.is_open or (
            self.has_key and not self._has_tried.is_set() and not self.is_overdue
        )

    @property
    def reason(self) -> str:
        """Why the key is not at hand."""
        if self.fault:
            return str(self.fault)
        return "The TPM has not answered yet." if self.tpm.is_present else "No TPM 2.0 was found."

    @property
    def key(self) -> bytes:
        if self._key is None:
            raise LockedError(f"The key to this device's sealed data is missing. {self.reason}")
        return self._key

    def wait(self) -> None:
        """Gives the TPM a moment, if the agent has just started."""
        if self.has_key and not self.is_open:
            self._has_tried.wait(max(0, self._patient_until - time.monotonic()))

    def unlock(self, check: Check = lambda: None) -> None:
        """Asks the TPM for the key, once. If that fails, `fault` says why."""
        try:
            if self.stored and not self.is_open:
                self._key, self.fault = self.tpm.unseal(self.stored.key, check), None
            elif self.has_key and not self.is_open:
                raise ForeignKeyError("Both copies of sealing.json are damaged or gone.")
        except TpmError as error:
            self.fault = error
        finally:
            self._has_tried.set()

    def new_key(self, check: Check = lambda: None) -> tuple[bytes, SealedKey] | None:
        """A key that the TPM has sealed and given back. If there is none, `fault` says why."""
        key = encryption.new_key()
        try:
            sealed = self.tpm.seal(key, check)
            if self.tpm.unseal(sealed, check) != key:
                raise TpmError("The TPM gives back other bytes than it was given.")
        except TpmError as error:
            self.fault = TpmError(str(error)) if isinstance(error, ForeignKeyError) else error
            return None
        return key, sealed

    def adopt(self, key: bytes, sealed: SealedKey) -> None:
        """Stores a new key, before anything is encrypted with it."""
        self._record.save(stored := StoredKey(sealed))
        self._key, self.stored, self.fault, self.has_key = key, stored, None, True

    def forget(self) -> None:
        """Lets go of the key, so that the device can do without its TPM, or seal to another."""
        self._record.delete()
        self.has_key, self.stored, self.fault, self._key = False, None, None, None

    def repair(self) -> None:
        """Only the holder of the folder's lock may call it."""
        self._record.load(repair=True)

    def note_converted(self, is_all_sealed: bool | None) -> None:
        if self.stored and self.stored.is_all_sealed != is_all_sealed:
            self._record.save(stored := replace(self.stored, is_all_sealed=is_all_sealed))
            self.stored = stored

    def to_store(self, data: bytes) -> bytes:
        return encryption.encrypt(data, self.key) if self.is_sealing else data

    def from_store(self, data: bytes) -> bytes:
        """Raises DecryptionError for damage."""
        return encryption.decrypt(data, self.key) if encryption.is_encrypted(data) else data
