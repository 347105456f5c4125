"""A device's status and telemetry as a file, for a site with no network. Its own key signs it.

The first line is the report. Each further line is one sample, signed by itself, so that neither
end needs the whole file in memory. Each signed line is then encrypted to the fleet's CA, so a
damaged one costs no other.
"""

from collections.abc import Callable

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from edgefleet_ota.errors import BadSignatureError
from edgefleet_ota.formats import FORMAT, Count, Digest, decode
from edgefleet_ota.messages import Status, Word
from edgefleet_ota.pem_keys import load_private_key, load_public_key
from edgefleet_ota.recipients import decrypt_as, encrypt_to_authority
from edgefleet_ota.samples import Age, Sample, parse_sample
from edgefleet_ota.telemetry import Batch
from edgefleet_ota.tls import fingerprint

MAX_REPORT_BYTES = 64 * 2**20  # Of each line.
_CONTEXT = b"edgefleet field report\0"  # So that the signature can stand for nothing else.
_SAMPLE_CONTEXT = b"edgefleet sample\0"
_PURPOSE = b"edgefleet field report"
_ENCRYPTED = b'{"encrypted":'
_SCHEME = ec.ECDSA(hashes.SHA256())


class FieldReport(msgspec.Struct, frozen=True):
    status: Status
    telemetry: Batch
    clock: Count  # The device's, when it wrote the report.
    format: int = FORMAT


class SignedReport(msgspec.Struct, frozen=True):
    device: Word
    signature: bytes
    report: msgspec.Raw
    format: int = FORMAT


class SignedSample(msgspec.Struct, frozen=True):
    device: Word
    signature: bytes
    age: Age
    clock: Count  # As in its report.
    sample: bytes
    format: int = FORMAT


class EncryptedLine(msgspec.Struct, frozen=True):
    encrypted: bytes  # First, which is how a reader knows it from a plain line.
    authority: Digest  # The fingerprint of the CA's certificate.
    format: int = FORMAT


def encrypt_line(line: bytes, authority: str) -> bytes:
    encrypted = encrypt_to_authority(line, authority, _PURPOSE)
    return msgspec.json.encode(EncryptedLine(encrypted, fingerprint(authority)))


def plain_line(line: bytes, key_of: Callable[[str], str]) -> bytes:
    """`key_of` gives a CA's private key by its fingerprint. A plain line comes back as it is."""
    if not line.startswith(_ENCRYPTED):
        return line
    found = decode(line, EncryptedLine, "report")
    return decrypt_as(key_of(found.authority), found.encrypted, _PURPOSE)


def sign_report(report: FieldReport, device: str, private_key: str) -> bytes:
    body = msgspec.json.encode(report)
    signature = _sign(_CONTEXT + body, private_key)
    return msgspec.json.encode(SignedReport(device, signature, msgspec.Raw(body)))


def verify_report(signed: SignedReport, public_key: str) -> FieldReport:
    _verify(_CONTEXT + bytes(signed.report), signed.signature, public_key, "report")
    return decode(bytes(signed.report), FieldReport, "report")


def sign_sample(sample: bytes, age: float, clock: int, device: str, private_key: str) -> bytes:
    signature = _sign(_SAMPLE_CONTEXT + sample, private_key)
    return msgspec.json.encode(SignedSample(device, signature, age, clock, sample))


def verify_sample(signed: SignedSample, public_key: str) -> Sample:
    _verify(_SAMPLE_CONTEXT + signed.sample, signed.signature, public_key, "sample")
    return parse_sample(signed.sample)


def _sign(data: bytes, private_key: str) -> bytes:
    key = load_private_key(private_key)
    return key.sign(data, _SCHEME)


def _verify(data: bytes, signature: bytes, public_key: str, what: str) -> None:
    key = load_public_key(public_key)
    try:
        key.verify(signature, data, _SCHEME)
    except InvalidSignature:
        raise BadSignatureError(f"The {what} is not signed by that device's key.") from None
