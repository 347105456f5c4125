"""An offline bundle: one file that stands in for the server at a site with no network.

It is an uncompressed ZIP of the objects that a device would fetch, under the same names, with an
index and each device's assignment. A device reads it as a source, through the same checks as MQTT.
Nothing is ever extracted by name, so a bundle cannot write anywhere, and nothing in it expands.

Unless it is for agents of 0.1.0, that ZIP is encrypted. The header has its key for each device.
"""

import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import IO

import msgspec

from edgefleet_common.encryption import DecryptionError, decrypting, read_header
from edgefleet_common.errors import InputError
from edgefleet_ota.errors import MisaddressedError, NotFoundError, RejectedError, TamperedError
from edgefleet_ota.formats import FORMAT, Name, decode
from edgefleet_ota.recipients import decrypt_as, encrypt_to_device
from edgefleet_ota.telemetry import Receipt
from edgefleet_ota.transfer.source import CHUNK_BYTES, read_all
from edgefleet_ota.trust.envelope import Envelope, Validity

Opener = Callable[[], AbstractContextManager[IO[bytes]]]

INDEX = "index"
MAX_DOCUMENT_BYTES = 2**20
# Further than this past a bundle's making, a device's clock is taken to be wrong.
BELIEVABLE_SECONDS = 5 * 365 * 86_400
_PURPOSE = b"edgefleet bundle"
_NOT_FOR_US = "This bundle was not made for this device. Export one that selects it."
_DAMAGE = (
    zipfile.BadZipFile,
    EOFError,
    NotImplementedError,
    RuntimeError,
    OSError,
    ValueError,
    OverflowError,
)


class ExpiredError(RejectedError):
    code = "expired"


class Index(msgspec.Struct, frozen=True):
    name: Name
    version: Name
    validity: Envelope
    format: int = FORMAT


class DeviceEntry(msgspec.Struct, frozen=True):
    """What a bundle holds for one device."""

    assignment: Envelope
    receipt: Receipt | None = None  # For telemetry that reached the server as a file.
    format: int = FORMAT
    settings: Envelope | None = None
    samples: dict[str, int] = {}  # The ids and revisions of those that came with its reports.


class Recipients(msgspec.Struct, frozen=True):
    keys: dict[str, bytes]  # The bundle's key, by the id of the device that can unwrap it.
    format: int = FORMAT


def header_for(key: bytes, public_keys: Mapping[str, str]) -> bytes:
    """The header of a bundle that is encrypted with `key`, for devices with these public keys."""
    keys = {device: encrypt_to_device(key, it, _PURPOSE) for device, it in public_keys.items()}
    return msgspec.json.encode(Recipients(keys))


def write_bundle(
    out: IO[bytes],
    index: Index,
    entries: Mapping[str, DeviceEntry],
    objects: Mapping[str, bytes | Opener],
) -> None:
    documents = {INDEX: index} | {_entry_name(device): it for device, it in entries.items()}
    encoded = {name: msgspec.json.encode(document) for name, document in documents.items()}
    with zipfile.ZipFile(out, "w") as archive:
        for name, content in {**encoded, **objects}.items():
            with archive.open(name, "w", force_zip64=callable(content)) as member:
                if isinstance(content, bytes):
                    member.write(content)
                else:
                    with content() as file:
                        shutil.copyfileobj(file, member)


class Bundle:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.index = decode(read_all(self, INDEX, MAX_DOCUMENT_BYTES), Index, "bundle")

    def entry_for(self, device: str) -> DeviceEntry:
        try:
            return decode(
                read_all(self, _entry_name(device), MAX_DOCUMENT_BYTES), DeviceEntry, "bundle"
            )
        except NotFoundError:
            raise MisaddressedError(_NOT_FOR_US) from None

    def stream(self, name: str, offset: int = 0) -> Iterator[bytes]:
        try:
            entry = self._archive.getinfo(name)
            if entry.compress_type != zipfile.ZIP_STORED:
                raise zipfile.BadZipFile(f"{name} is compressed")
            with self._archive.open(entry) as member:
                member.seek(offset)
                yield from iter(lambda: member.read(CHUNK_BYTES), b"")
        except KeyError:
            raise NotFoundError(f"The bundle does not hold {name}.") from None
        except _DAMAGE as error:
            raise TamperedError(f"The bundle is damaged{_cause(error)}. Copy it again.") from error


@contextmanager
def open_bundle(file: Path | IO[bytes], device: str, private_key: str) -> Iterator[Bundle]:
    with ExitStack() as stack:
        try:
            stored = stack.enter_context(file.open("rb")) if isinstance(file, Path) else file
            archive = stack.enter_context(zipfile.ZipFile(_plain(stored, device, private_key)))
        except _DAMAGE as error:
            raise InputError(
                f"That is not a whole bundle{_cause(error)}. Copy it again."
            ) from error
        yield Bundle(archive)


def check_validity(validity: Validity, signed_time: int, clock: float) -> None:
    """Refuse an expired bundle, by the last signed time and by any clock that is believable."""
    now = max(signed_time, clock if clock < validity.issued + BELIEVABLE_SECONDS else 0)
    if now > validity.expires:
        days = (validity.expires - validity.issued) // 86_400
        raise ExpiredError(
            f"The bundle was valid for {days} days, which have passed. Export a new one, "
            "or set this device's clock if it is wrong."
        )


def _plain(file: IO[bytes], device: str, private_key: str) -> IO[bytes]:
    if (header := read_header(file)) is None:
        return file
    if (wrapped := decode(header, Recipients, "bundle").keys.get(device)) is None:
        raise MisaddressedError(_NOT_FOR_US)
    return decrypting(file, decrypt_as(private_key, wrapped, _PURPOSE))


def _cause(error: Exception) -> str:
    return "" if isinstance(error, DecryptionError) else f" ({error})"


def _entry_name(device: str) -> str:
    return f"device/{device}"
