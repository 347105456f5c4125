"""Join tokens, and giving devices their identities and certificates."""

import secrets

from sqlmodel import select

from fleet_server.devices import inventory
from fleet_server.errors import DeniedError
from fleet_server.fleet import Work
from fleet_server.store.tables import Device, Invitation
from fleet_server.trust import authority, certificates, repository
from fleet_server.trust.certificates import PublicKey
from fleet_server.trust.upkeep import last_restoration
from ota.enrolment import Credentials, EnrolRequest, JoinToken, RenewRequest
from ota.formats import digest_of
from ota.messages import Hello
from ota.tls import fingerprint


def invite(work: Work, uses: int, seconds: float, labels: dict[str, str]) -> str:
    trust, secret = repository.trust(work), secrets.token_urlsafe(24)
    work.db.add(
        Invitation(
            sha256=digest_of(secret.encode()),
            uses_left=uses,
            expires=work.now + seconds,
            labels=labels,
            created=work.now,
        )
    )
    return JoinToken(
        trust.fleet.endpoints.enrolment,
        secret,
        fingerprint(trust.fleet.authority),
        trust.root_version,
        digest_of(trust.root.encode()),
    ).encode()


def enrol(work: Work, request: EnrolRequest) -> Credentials:
    """A repeat with the same key, as after a lost reply, is the same device and costs no use."""
    invitation = work.db.get(Invitation, digest_of(request.secret.encode()))
    advice = "Make another with `edgefleet token create`."
    if invitation is None:
        raise DeniedError(f"This server does not know that join token. {advice}")
    key = certificates.proven_key(request.csr)
    same_key = select(Device).where(Device.public_key == certificates.public_pem(key))
    if (device := work.db.exec(same_key).first()) is None:
        if invitation.expires < work.now:
            raise DeniedError(f"The join token has expired. {advice}")
        if invitation.uses_left < 1:
            raise DeniedError(f"The join token is used up. {advice}")
        inventory.check_name_is_free(work, request.hello.name)
        invitation.uses_left -= 1
        device = _new_device(work, secrets.token_hex(8), request.hello, key)
        device.labels = device.labels | invitation.labels  # The operator's word wins.
        _certify(work, device, key)
        work.db.add(device)
    return _credentials(work, device, key, request.root_version)


def renew(work: Work, request: RenewRequest) -> Credentials:
    key, device = certificates.proven_key(request.csr), work.db.get(Device, request.device)
    if device is None or device.public_key != certificates.public_pem(key):
        raise DeniedError("This server does not know that device.")
    return _credentials(work, device, key, request.root_version)


def needs_certificate(work: Work, device: Device) -> bool:
    ageing = device.certificate_expires - work.now < certificates.RENEW_WITHIN_SECONDS
    return ageing or device.authority != fingerprint(repository.trust(work).fleet.authority)


def adopt(work: Work, device_id: str, hello: Hello) -> Device | None:
    """Take in a device that enrolled after the backup from which this server was restored."""
    issuer = repository.trust(work).fleet.authority
    key = certificates.certified_key(hello.certificate, device_id, issuer)
    if key is None or last_restoration(work) is None:
        return None
    device = _new_device(work, device_id, hello, key)
    if inventory.named(work, hello.name):
        device.name = f"{hello.name[:47]}-{device_id}"
    _record_certificate(device, hello.certificate, issuer)
    device.sequence = device.issued = int(work.now)  # Past any that the lost server used.
    work.db.add(device)
    return device


def _new_device(work: Work, device_id: str, hello: Hello, key: PublicKey) -> Device:
    return Device(
        id=device_id,
        name=hello.name,
        labels=hello.labels,
        public_key=certificates.public_pem(key),
        enrolled=work.now,
        hello=hello,
    )


def _credentials(work: Work, device: Device, key: PublicKey, root_version: int) -> Credentials:
    if device.revoked:
        raise DeniedError("This device was revoked. Enrol it again from an empty state folder.")
    if needs_certificate(work, device):
        _certify(work, device, key)
    roots = repository.roots_from(work, root_version)
    return Credentials(device.id, device.certificate, tuple(roots))


def _certify(work: Work, device: Device, key: PublicKey) -> None:
    current = repository.trust(work).fleet.authority
    certificate = authority.issuer(work, current).certify(device.id, key, work.now)
    _record_certificate(device, certificate, current)


def _record_certificate(device: Device, certificate: str, issuer: str) -> None:
    device.certificate, device.authority = certificate, fingerprint(issuer)
    device.certificate_expires = certificates.expiry(certificate)
