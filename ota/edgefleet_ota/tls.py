"""TLS for clients of the fleet's own certificate authority."""

import os
import ssl
from functools import lru_cache

from edgefleet_ota.formats import digest_of

_NO_CHECK_TIME = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME, which `ssl` does not name.


def client_context(authority: str, identity: tuple[str, str] | None = None) -> ssl.SSLContext:
    """A context that trusts `authority` alone. `identity` is a certificate and its key, as PEM."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authority)
    # A board's clock can be decades out either way, and only the server can put that right.
    context.verify_flags |= _NO_CHECK_TIME
    if identity:
        # `ssl` takes only paths. Pipes need no disk, which may be full or read-only.
        certificate, key = map(_pipe_holding, identity)
        try:
            context.load_cert_chain(f"/dev/fd/{certificate}", f"/dev/fd/{key}")
        finally:
            os.close(certificate)
            os.close(key)
    return context


@lru_cache(16)
def fingerprint(certificate: str) -> str:
    return digest_of(ssl.PEM_cert_to_DER_cert(certificate))


def _pipe_holding(text: str) -> int:
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as file:
        file.write(text)
    return reader
