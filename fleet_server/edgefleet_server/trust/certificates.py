"""Makes and reads X.509 certificates. No I/O, and the time arrives as an argument.

Every certificate is valid from 1970, so that a board with no clock can connect.
"""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timezone

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from edgefleet_common.errors import InputError
from edgefleet_common.listen import ip_address

PEM = serialization.Encoding.PEM
LIFETIME_SECONDS = 365 * 86_400
RENEW_WITHIN_SECONDS = LIFETIME_SECONDS / 3
_START = datetime(1970, 1, 1, tzinfo=timezone.utc)
_NEVER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=timezone.utc)  # RFC 5280's word for it.

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey


@dataclass(frozen=True)
class Issuer:
    name: x509.Name
    key: PrivateKey

    @classmethod
    def new(cls) -> "Issuer":
        return cls(_name(f"Edgefleet CA {secrets.token_hex(4)}"), new_key())

    @classmethod
    def load(cls, certificate: str, key: bytes) -> "Issuer":
        private = serialization.load_pem_private_key(key, None)
        assert isinstance(private, PrivateKey)
        return cls(load(certificate).subject, private)

    def certify_authority(self, other: "Issuer") -> str:
        signs_certificates = x509.KeyUsage(
            False, False, False, False, False, True, True, False, False
        )
        critical = [x509.BasicConstraints(ca=True, path_length=None), signs_certificates]
        return self._sign(other.name, other.key.public_key(), _NEVER, critical, [])

    def certify(self, name: str, key: PublicKey, now: float, hosts: Iterable[str] = ()) -> str:
        """Certifies a server at `hosts` or, with none, a client. Neither can pass for the other."""
        names = [x509.IPAddress(ip) if (ip := ip_address(h)) else x509.DNSName(h) for h in hosts]
        use = ExtendedKeyUsageOID.SERVER_AUTH if names else ExtendedKeyUsageOID.CLIENT_AUTH
        others: list[x509.ExtensionType] = [x509.ExtendedKeyUsage([use])]
        others += [x509.SubjectAlternativeName(names)] if names else []
        expires = datetime.fromtimestamp(now + LIFETIME_SECONDS, timezone.utc)
        return self._sign(_name(name), key, expires, [x509.BasicConstraints(False, None)], others)

    def _sign(
        self,
        subject: x509.Name,
        key: PublicKey,
        expires: datetime,
        critical: list[x509.ExtensionType],
        others: list[x509.ExtensionType],
    ) -> str:
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(self.name, subject, key, serial, _START, expires)
        identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(key),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()),
        ]
        for extension in (*critical, *others, *identifiers):
            builder = builder.add_extension(extension, critical=extension in critical)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(PEM).decode()


def new_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def private_pem(key: PrivateKey) -> bytes:
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def public_pem(key: PublicKey) -> str:
    return key.public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def load(certificate: str) -> x509.Certificate:
    return x509.load_pem_x509_certificate(certificate.encode())


def expiry(certificate: str) -> float:
    return load(certificate).not_valid_after_utc.timestamp()


def is_due(expires: float, now: float) -> bool:
    """Whether a certificate needs renewal: it is ageing, or a wrong clock made it last too long."""
    return not RENEW_WITHIN_SECONDS <= expires - now <= LIFETIME_SECONDS + 86_400


def proven_key(csr: str) -> PublicKey:
    """Returns the key of a signing request. All else that the request asks for is ignored."""
    try:
        request = x509.load_pem_x509_csr(csr.encode())
        key = request.public_key()
        if (
            request.is_signature_valid
            and isinstance(key, PublicKey)
            and key.curve.name == "secp256r1"
        ):
            return key
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        pass
    raise InputError("The request is not signed by a P-256 key of its own.")


def certified_key(certificate: str, name: str, authority: str) -> PublicKey | None:
    """Returns the certificate's key, if `authority` issued it to `name`."""
    try:
        parsed = load(certificate)
        parsed.verify_directly_issued_by(load(authority))
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
        return None
    key = parsed.public_key()
    return key if parsed.subject == _name(name) and isinstance(key, PublicKey) else None


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
