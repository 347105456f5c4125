"""What the root key says about the fleet, beyond TUF's own roles. It rides in `root.json`."""

from typing import TYPE_CHECKING, Any

import msgspec

from edgefleet_ota.formats import FORMAT, Count, decode, digest_of

if TYPE_CHECKING:
    from tuf.api.metadata import Root

FIELD = "x-edgefleet"


class Endpoints(msgspec.Struct, frozen=True):
    brokers: tuple[str, ...]  # mqtts://HOST:PORT, in the order to try.
    enrolment: str  # https://HOST:PORT


class FleetInfo(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    epoch: Count
    assignment_keyid: str
    assignment_key: dict[str, Any]  # It signs assignments, the time and offline bundles.
    authority: str  # The CA's certificate, as PEM.
    endpoints: Endpoints

    @property
    def key(self) -> Any:
        from securesystemslib.signer import Key  # On use, as in `envelope`.

        return Key.from_dict(self.assignment_keyid, dict(self.assignment_key))


def fleet_of(root: "Root") -> FleetInfo:
    return decode(msgspec.json.encode(root.unrecognized_fields.get(FIELD)), FleetInfo, "root")


def set_fleet(root: "Root", fleet: FleetInfo) -> None:
    root.unrecognized_fields[FIELD] = msgspec.json.decode(msgspec.json.encode(fleet))


def root_fingerprint(root: bytes) -> str:
    return digest_of(root)[:16]


def target_path(name: str, version: str, target: str) -> str:
    """Where a manifest stands among the repository's targets."""
    return f"{name}/{version}/{target}.json"
