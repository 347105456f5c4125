"""The HTTPS request with which simulated devices leave their fleet."""

from typing import Annotated

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from edgefleet_ota.formats import FORMAT
from edgefleet_ota.messages import Word
from edgefleet_ota.pem_keys import load_private_key

LEAVE_PATH = "/enroll/v1/departures"
MOST_AT_ONCE = 250
SIMULATED = {"simulated": "true"}  # Their label.
_SCHEME = ec.ECDSA(hashes.SHA256())


class LeaveRequest(msgspec.Struct, frozen=True):
    signatures: Annotated[dict[Word, bytes], msgspec.Meta(max_length=MOST_AT_ONCE)]  # By device id.
    format: int = FORMAT


def sign(device: str, private_pem: str) -> bytes:
    key = load_private_key(private_pem)
    return key.sign(_statement(device), _SCHEME)


def is_signed_by(device: str, signature: bytes, public_pem: str) -> bool:
    key = serialization.load_pem_public_key(public_pem.encode())
    if not isinstance(key, ec.EllipticCurvePublicKey):
        return False
    try:
        key.verify(signature, _statement(device), _SCHEME)
    except InvalidSignature:
        return False
    return True


def _statement(device: str) -> bytes:
    """The bytes to sign. Nothing else that a device signs has this form."""
    return f"edgefleet: {device} leaves".encode()
