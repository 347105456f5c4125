"""DSSE envelopes, signed by the online key that the root certifies.

The signing library is imported on use. A model's worker reads the types that hold an envelope, and
would pay for it in memory and at every start.
"""

import copy
from typing import Any, TypeVar

import msgspec

from edgefleet_ota.errors import BadSignatureError
from edgefleet_ota.formats import FORMAT, decode
from edgefleet_ota.trust.fleet import FleetInfo

T = TypeVar("T")
Envelope = dict[str, Any]

# The type is signed too, so that one kind of statement can never pass for another.
PAYLOAD_TYPES = {
    "Assignment": "application/vnd.edgefleet.assignment+json",
    "Command": "application/vnd.edgefleet.command+json",
    "DeviceSettings": "application/vnd.edgefleet.settings+json",
    "Time": "application/vnd.edgefleet.time+json",
    "Validity": "application/vnd.edgefleet.bundle-validity+json",
}


class Time(msgspec.Struct, frozen=True):
    """The server's clock, in reply to a device's nonce."""

    nonce: str
    now: int
    format: int = FORMAT


class Validity(msgspec.Struct, frozen=True):
    """When an offline bundle was made, and until when it may be installed."""

    issued: int
    expires: int
    format: int = FORMAT


def seal(statement: object, signer: Any) -> Envelope:
    from securesystemslib import dsse

    payload = msgspec.json.encode(statement, order="deterministic")
    envelope = dsse.Envelope(payload, PAYLOAD_TYPES[type(statement).__name__], {})
    envelope.sign(signer)
    return dict(envelope.to_dict())


def open_envelope(sealed: Envelope, fleet: FleetInfo, kind: type[T]) -> T:
    """Check an envelope's signature, and only then parse its payload."""
    from securesystemslib import dsse
    from securesystemslib.exceptions import Error as SigningError

    what = kind.__name__.lower().replace("devicesettings", "settings document")
    try:
        envelope = dsse.Envelope.from_dict(copy.deepcopy(sealed))
        envelope.verify([fleet.key], threshold=1)
    except (SigningError, AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise BadSignatureError(
            f"The {what} is not signed by this fleet's key, or was changed after signing."
        ) from error
    if envelope.payload_type != PAYLOAD_TYPES[kind.__name__]:
        raise BadSignatureError(f"The signed statement is no {what}.")
    return decode(envelope.payload, kind, what)
