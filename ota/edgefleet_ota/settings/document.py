"""The signed, numbered document of one device's settings.

It is numbered apart from the assignment, so that neither travels again when the other changes.
Values that may hold a password are encrypted to the device's own key, for brokers and bundles.
"""

from collections.abc import Mapping

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from edgefleet_ota.assignment import Serial
from edgefleet_ota.errors import MalformedError, MisaddressedError, ReplayedError
from edgefleet_ota.formats import Count, format_field
from edgefleet_ota.settings.keys import Flat, Value
from edgefleet_ota.trust.envelope import Envelope, open_envelope
from edgefleet_ota.trust.fleet import FleetInfo

MAX_BYTES = 32_000  # Of a device's keys and values, so that they fit one packet.
_POINT_BYTES = 33
_NONCE = bytes(12)  # Each key is used once.


class DeviceSettings(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: int = format_field()
    requires: tuple[str, ...] = ()
    device: str
    serial: Serial
    values: Flat = {}
    secrets: bytes = b""  # More values, from `encrypt`.
    keep: tuple[str, ...] = ()  # Parts that stay as the device has them.
    hidden: tuple[str, ...] = ()  # Keys with a secret in a place where the device sees none.
    attempt: Count = 0  # When it changes, the device tries again what it went back from.


def verify_settings(envelope: Envelope, fleet: FleetInfo, device: str) -> DeviceSettings:
    """The caller must still hold its serial against the highest that it has seen."""
    settings = open_envelope(envelope, fleet, DeviceSettings)
    if settings.device != device:
        raise MisaddressedError("The settings are for another device.")
    if settings.serial[0] > fleet.epoch:  # Or a stolen key could outrank its successor.
        raise ReplayedError(f"The settings are past the fleet's epoch, {fleet.epoch}.")
    return settings


def encrypt(values: Mapping[str, Value], public_key: str) -> bytes:
    """By ECIES: a new P-256 key, HKDF-SHA256 and AES-GCM. That key's public point comes first."""
    if not values:
        return b""
    theirs = serialization.load_pem_public_key(public_key.encode())
    assert isinstance(theirs, ec.EllipticCurvePublicKey)
    own = ec.generate_private_key(theirs.curve)
    form = serialization.PublicFormat.CompressedPoint
    point = own.public_key().public_bytes(serialization.Encoding.X962, form)
    return point + _cipher(own, theirs, point).encrypt(_NONCE, msgspec.json.encode(values), None)


def decrypt(secrets: bytes, private_key: str) -> Flat:
    if not secrets:
        return {}
    own = serialization.load_pem_private_key(private_key.encode(), None)
    assert isinstance(own, ec.EllipticCurvePrivateKey)
    point, body = secrets[:_POINT_BYTES], secrets[_POINT_BYTES:]
    try:
        theirs = ec.EllipticCurvePublicKey.from_encoded_point(own.curve, point)
        return msgspec.json.decode(
            _cipher(own, theirs, point).decrypt(_NONCE, body, None), type=Flat
        )
    except (ValueError, InvalidTag, msgspec.MsgspecError):
        raise MalformedError("The settings' secrets are not for this device's key.") from None


def _cipher(
    own: ec.EllipticCurvePrivateKey, theirs: ec.EllipticCurvePublicKey, point: bytes
) -> AESGCM:
    derivation = HKDF(hashes.SHA256(), 32, None, b"edgefleet settings\0" + point)
    return AESGCM(derivation.derive(own.exchange(ec.ECDH(), theirs)))
