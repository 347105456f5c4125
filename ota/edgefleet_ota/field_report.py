"""A device's status and telemetry as a file, for a site with no network. Its own key signs it."""

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from edgefleet_ota.errors import BadSignatureError
from edgefleet_ota.formats import FORMAT, Count, decode
from edgefleet_ota.messages import Status, Word
from edgefleet_ota.telemetry import Batch

MAX_REPORT_BYTES = 64 * 2**20
_CONTEXT = b"edgefleet field report\0"  # So that the signature can stand for nothing else.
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


def sign_report(report: FieldReport, device: str, private_key: str) -> bytes:
    key = serialization.load_pem_private_key(private_key.encode(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    body = msgspec.json.encode(report)
    signature = key.sign(_CONTEXT + body, _SCHEME)
    return msgspec.json.encode(SignedReport(device, signature, msgspec.Raw(body)))


def verify_report(signed: SignedReport, public_key: str) -> FieldReport:
    key = serialization.load_pem_public_key(public_key.encode())
    assert isinstance(key, ec.EllipticCurvePublicKey)
    try:
        key.verify(signed.signature, _CONTEXT + bytes(signed.report), _SCHEME)
    except InvalidSignature:
        raise BadSignatureError("The report is not signed by that device's key.") from None
    return decode(bytes(signed.report), FieldReport, "report")
