"""Hashes passwords with Argon2id, and still checks the scrypt hashes that 0.1.0 stored."""

import hashlib
import hmac
import threading

from argon2 import PasswordHasher
from argon2.exceptions import InvalidHashError, VerificationError

AT_ONCE = 2  # A hash takes 32 MiB, so further logins wait.

_HASHER = PasswordHasher(time_cost=3, memory_cost=32 * 1024, parallelism=1)
_SLOTS = threading.BoundedSemaphore(AT_ONCE)
_SCRYPT_OF_NOBODY = "scrypt$32768$8$3$salt$"  # With the costs that 0.1.0 used.


def hash_password(password: str) -> str:
    with _SLOTS:
        return _HASHER.hash(password)


def matches(password: str, stored: str | None) -> bool:
    """Checks a password against a user's hash, or against None if there is no such user.

    Every failure costs one hash of each kind. Its time therefore shows neither whether the user
    exists nor which kind of hash they have.
    """
    with _SLOTS:
        if stored and not _is_scrypt(stored):
            return _matches_argon2(password, stored) or _matches_scrypt(password, _SCRYPT_OF_NOBODY)
        if _matches_scrypt(password, stored or _SCRYPT_OF_NOBODY):
            return True
        _HASHER.hash(password)
        return False


def is_outdated(stored: str) -> bool:
    return _is_scrypt(stored) or _HASHER.check_needs_rehash(stored)


def _is_scrypt(stored: str) -> bool:
    return stored.startswith("scrypt$")


def _matches_argon2(password: str, stored: str) -> bool:
    try:
        return _HASHER.verify(stored, password)
    except (VerificationError, InvalidHashError):
        return False


def _matches_scrypt(password: str, stored: str) -> bool:
    _, *costs, salt, expected = stored.split("$")
    n, r, p = map(int, costs)
    key = hashlib.scrypt(password.encode(), salt=salt.encode(), n=n, r=r, p=p, maxmem=2**27)
    return hmac.compare_digest(key.hex(), expected)
