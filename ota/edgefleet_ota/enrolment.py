"""Join tokens, and the HTTPS exchange in which a device gets or renews its certificate."""

import base64
from typing import Annotated

import msgspec

from edgefleet_common.errors import InputError
from edgefleet_ota.errors import MalformedError
from edgefleet_ota.formats import FORMAT, Count, Digest, Name, decode, digest_of
from edgefleet_ota.messages import Hello, Word

AUTHORITIES_PATH = "/enroll/v1/authorities"
ENROLL_PATH = "/enroll/v1/devices"
RENEW_PATH = "/enroll/v1/renewals"
MAX_REQUEST_BYTES = 64 * 1024
MAX_REPLY_BYTES = 4 * 2**20
TOKEN_PREFIX = "efj1."


class JoinToken(msgspec.Struct, frozen=True, array_like=True):
    """All that a new device needs to find its server, and to know it from an impostor."""

    url: Annotated[str, msgspec.Meta(pattern=r"\Ahttps://[!-~]+\Z")]
    secret: Word
    authority_sha256: Digest
    root_version: Count
    root_sha256: Digest

    def encode(self) -> str:
        return TOKEN_PREFIX + base64.urlsafe_b64encode(msgspec.json.encode(self)).decode().strip(
            "="
        )


def parse_join_token(text: str) -> JoinToken:
    try:
        packed = "".join(text.split()).removeprefix(TOKEN_PREFIX)  # Mail and terminals wrap it.
        return msgspec.json.decode(base64.urlsafe_b64decode(packed + "=="), type=JoinToken)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise InputError(
            "That is not a whole join token. Make one with `edgefleet token create`."
        ) from error


class Authorities(msgspec.Struct, frozen=True):
    """The fleet's CA and those before it, one of which a token names."""

    certificates: tuple[str, ...]
    format: int = FORMAT


class EnrolRequest(msgspec.Struct, frozen=True):
    secret: Word
    csr: str  # PEM. It proves that the device holds its key.
    hello: Hello
    root_version: Count
    format: int = FORMAT
    rename_if_taken: bool = False  # Nobody chose the name, so the server may add a suffix.
    is_hashed: bool = False  # `secret` is only its SHA-256, which takes an operator to admit.

    @property
    def secret_sha256(self) -> str:
        return self.secret if self.is_hashed else digest_of(self.secret.encode())

    def for_a_file(self) -> "EnrolRequest":
        """The same request, in a form that gives its finder no join token."""
        return msgspec.structs.replace(self, secret=self.secret_sha256, is_hashed=True)


class RenewRequest(msgspec.Struct, frozen=True):
    """Asks for a new certificate. The enrolled key signs the CSR, so the old one may be expired."""

    device: Word
    csr: str
    root_version: Count
    format: int = FORMAT


class Credentials(msgspec.Struct, frozen=True):
    device: Word
    certificate: str
    roots: tuple[str, ...]  # From the version that the request named, to the newest.
    format: int = FORMAT
    name: Name | None = None  # As the server lists the device. One of 0.1.0 does not say.


class _Refusal(msgspec.Struct):
    error: dict[str, str]


def refusal_message(body: bytes) -> str:
    try:
        return decode(body, _Refusal, "reply").error.get("message", "")
    except MalformedError:
        return "It does not answer as an Edgefleet server does."
