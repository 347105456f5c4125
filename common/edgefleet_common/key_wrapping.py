"""A file's key, locked with a passphrase or for the holder of a private key."""

import os
import unicodedata

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke, keywrap
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id

from edgefleet_common.encryption import DecryptionError

_SALT_BYTES = 16
_ARGON2ID = b"\x01"  # Names the method and its costs, so that a later release can raise them.
_HPKE = hpke.Suite(hpke.KEM.P256, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


class WrongPassphraseError(DecryptionError):
    code = "wrong_passphrase"


def wrap_with_passphrase(key: bytes, passphrase: str) -> bytes:
    salt = os.urandom(_SALT_BYTES)
    return _ARGON2ID + salt + keywrap.aes_key_wrap(_stretch(passphrase, salt), key)


def unwrap_with_passphrase(wrapped: bytes, passphrase: str) -> bytes:
    method, salt, locked = wrapped[:1], wrapped[1 : 1 + _SALT_BYTES], wrapped[1 + _SALT_BYTES :]
    if method != _ARGON2ID or len(salt) < _SALT_BYTES:
        raise DecryptionError("The locked key is damaged, or a later Edgefleet wrote it.")
    try:
        return keywrap.aes_key_unwrap(_stretch(passphrase, salt), locked)
    except keywrap.InvalidUnwrap:
        raise WrongPassphraseError("The passphrase is wrong, or the file is damaged.") from None


def wrap_for(key: bytes, public_key: ec.EllipticCurvePublicKey, purpose: bytes) -> bytes:
    """Wraps with HPKE (RFC 9180). It unwraps only for the same `purpose`."""
    return _HPKE.encrypt(key, public_key, purpose)


def unwrap_with(wrapped: bytes, private_key: ec.EllipticCurvePrivateKey, purpose: bytes) -> bytes:
    try:
        return _HPKE.decrypt(wrapped, private_key, purpose)
    except (InvalidTag, ValueError):
        raise DecryptionError("The file is damaged, or was encrypted to another key.") from None


def _stretch(passphrase: str, salt: bytes) -> bytes:
    """Argon2id with the second set of costs that RFC 9106 recommends: 64 MiB and three passes."""
    # As RFC 8265: é may be typed as one character or two, and a pasted space may be a no-break one.
    spaced = "".join(" " if unicodedata.category(it) == "Zs" else it for it in passphrase)
    text = unicodedata.normalize("NFC", spaced).encode(errors="surrogateescape")
    return Argon2id(salt=salt, length=32, iterations=3, lanes=4, memory_cost=2**16).derive(text)
