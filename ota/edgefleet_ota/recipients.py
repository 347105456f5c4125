"""Encrypts to a device or to the fleet's CA, by the P-256 keys that they have anyway."""

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from edgefleet_common.key_wrapping import unwrap_with, wrap_for
from edgefleet_ota.pem_keys import load_private_key, load_public_key


def encrypt_to_device(data: bytes, public_key: str, purpose: bytes) -> bytes:
    key = load_public_key(public_key)
    return wrap_for(data, key, purpose)


def encrypt_to_authority(data: bytes, certificate: str, purpose: bytes) -> bytes:
    key = x509.load_pem_x509_certificate(certificate.encode()).public_key()
    assert isinstance(key, ec.EllipticCurvePublicKey)
    return wrap_for(data, key, purpose)


def decrypt_as(private_key: str, data: bytes, purpose: bytes) -> bytes:
    key = load_private_key(private_key)
    return unwrap_with(data, key, purpose)
