"""The signed, numbered document of one device's settings.

It is numbered apart from the assignment, so that neither travels again when the other changes.
Values that may hold a password are encrypted to the device's own key, for brokers and bundles.
"""

from collections.abc import Mapping

import msgspec

from edgefleet_common.encryption import DecryptionError
from edgefleet_ota.assignment import Serial
from edgefleet_ota.errors import MalformedError, MisaddressedError, ReplayedError
from edgefleet_ota.formats import Count, format_field
from edgefleet_ota.recipients import decrypt_as, encrypt_to_device
from edgefleet_ota.settings.keys import Flat, Value
from edgefleet_ota.trust.envelope import Envelope, open_envelope
from edgefleet_ota.trust.fleet import FleetInfo

MAX_BYTES = 32_000  # Of a device's keys and values, so that they fit one packet.
_PURPOSE = b"edgefleet settings"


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
    return encrypt_to_device(msgspec.json.encode(values), public_key, _PURPOSE) if values else b""


def decrypt(secrets: bytes, private_key: str) -> Flat:
    if not secrets:
        return {}
    try:
        return msgspec.json.decode(decrypt_as(private_key, secrets, _PURPOSE), type=Flat)
    except (DecryptionError, msgspec.MsgspecError):
        raise MalformedError("The settings' secrets are not for this device's key.") from None
