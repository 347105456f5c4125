"""Encrypts to a device or to the fleet's CA, by the P-256 keys that they have anyway."""

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from edgefleet_common.key_wrapping import unwrap_with, wrap_for


def encrypt_to_device(data: bytes, public_key: str, purpose: bytes) -> bytes:
    key = serialization.load_pem_public_key(public_key.encode())
    assert isinstance(key, ec.EllipticCurvePublicKey)
    return wrap_for(data, key, purpose)


def encrypt_to_authority(data: bytes, certificate: str, purpose: bytes) -> bytes:
    key = x509.load_pem_x509_certificate(certificate.encode()).public_key()
    assert isinstance(key, ec.EllipticCurvePublicKey)
    return wrap_for(data, key, purpose)


def decrypt_as(private_key: str, data: bytes, purpose: bytes) -> bytes:
    key = serialization.load_pem_private_key(private_key.encode(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return unwrap_with(data, key, purpose)
