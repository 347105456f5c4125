"""Gives devices their identities and certificates."""

import secrets

from sqlmodel import select

from edgefleet_ota.enrolment import Credentials, EnrolRequest, RenewRequest
from edgefleet_ota.messages import Hello
from edgefleet_ota.tls import fingerprint
from edgefleet_server.alerting.alerts import raise_alert
from edgefleet_server.devices import inventory, join_tokens, labels
from edgefleet_server.errors import DeniedError
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.governance import audit
from edgefleet_server.rollouts import audience
from edgefleet_server.store.tables.devices import Device, ExpectedDevice, StoredJoinToken
from edgefleet_server.trust import authority, certificates, repository
from edgefleet_server.trust.certificates import PublicKey
from edgefleet_server.trust.renewal import last_restoration


def enrol(fleet: Fleet, request: EnrolRequest) -> Credentials:
    """Gives a device that asks over the network its identity, if its join token is good."""
    if request.is_hashed:
        raise DeniedError("A request from a file needs `edgefleet device admit`.")
    return admit(fleet, request)


def admit(fleet: Fleet, request: EnrolRequest) -> Credentials:
    """The same, for a request that an operator brings."""
    with fleet.read() as work:
        if _will_be_refused(work, request):  # So that a stranger cannot hold up the writers.
            return _enrol(work, request)
    with fleet.write() as work:
        return _enrol(work, request)


def renew(fleet: Fleet, request: RenewRequest) -> Credentials:
    """Gives a device its certificate, which is a new one if the old one is due."""
    with fleet.read() as work:
        if _is_current(work, request):
            return _renew(work, request)
    with fleet.write(devices=[request.device]) as work:
        return _renew(work, request)


def needs_certificate(work: Work, device: Device) -> bool:
    ageing = certificates.is_due(device.certificate_expires, work.now)
    return ageing or device.authority != fingerprint(repository.trust(work).fleet.authority)


def adopt(work: Work, device_id: str, hello: Hello) -> Device | None:
    """Takes in a device that enrolled after the backup from which this server was restored."""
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


def _will_be_refused(work: Work, request: EnrolRequest) -> bool:
    """Checks the token. A spent one is still good for a repeat by a device that it enrolled."""
    key = certificates.public_pem(certificates.proven_key(request.csr))
    repeat = work.db.exec(select(Device.id).where(Device.public_key == key)).first()
    return join_tokens.find(work, request.secret_sha256, even_if_spent=bool(repeat)) is None


def _enrol(work: Work, request: EnrolRequest) -> Credentials:
    """Enrols a device. A repeat with the same key, as after a lost reply, costs no use."""
    token = join_tokens.find(work, request.secret_sha256, even_if_spent=True)
    advice = "Make another with `edgefleet token create`."
    if token is None:
        raise DeniedError(f"This server does not know that join token. {advice}")
    key = certificates.proven_key(request.csr)
    same_key = select(Device).where(Device.public_key == certificates.public_pem(key))
    if (device := work.db.exec(same_key).first()) is None:
        if token.uses_left < 1:
            raise DeniedError(f"The join token is used up. {advice}")
        if token.expires < work.now:
            raise DeniedError(f"The join token has expired. {advice}")
        name = request.hello.name
        while request.rename_if_taken and inventory.named(work, name):
            name = f"{request.hello.name[:55]}-{secrets.token_hex(3)}"
        inventory.check_name_is_free(work, name)
        token.uses_left -= 1
        device = _new_device(work, secrets.token_hex(8), request.hello, key)
        device.name = name
        _certify(work, device, key)
        _admit(work, device, token)
    return _credentials(work, device, key, request.root_version)


def _renew(work: Work, request: RenewRequest) -> Credentials:
    key, device = certificates.proven_key(request.csr), work.db.get(Device, request.device)
    if device is None or device.public_key != certificates.public_pem(key):
        raise DeniedError("This server does not know that device.")
    return _credentials(work, device, key, request.root_version)


def _is_current(work: Work, request: RenewRequest) -> bool:
    """Whether a renewal would change nothing, and so needs no write transaction."""
    device = work.db.get(Device, request.device)
    return device is None or not needs_certificate(work, device)


def _admit(work: Work, device: Device, token: StoredJoinToken) -> None:
    restricting, expected = labels.restricting_keys(work), work.db.get(ExpectedDevice, device.name)
    device.labels = {key: value for key, value in device.labels.items() if key not in restricting}
    labels.grant(device, (expected.labels if expected else {}) | token.labels)
    # A device picks its own name, so that alone must not earn it a restricted release.
    by_name = expected.labels.keys() - token.labels.keys() if expected else set()
    device.approved = not token.needs_approval and not by_name & restricting
    if expected:
        work.db.delete(expected)
    work.db.add(device)
    audit.record(
        work,
        f"device:{device.name}",
        "enrol",
        f"{device.id}, with join token {token.id}",
        device.id,
    )
    if not device.approved:
        raise_alert(work, "approval", "It gets no release until an operator approves it.", device)
    audience.catch_up(work, device)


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
    return Credentials(device.id, device.certificate, tuple(roots), name=device.name)


def _certify(work: Work, device: Device, key: PublicKey) -> None:
    current = repository.trust(work).fleet.authority
    certificate = authority.issuer(work, current).certify(device.id, key, work.now)
    _record_certificate(device, certificate, current)


def _record_certificate(device: Device, certificate: str, issuer: str) -> None:
    device.certificate, device.authority = certificate, fingerprint(issuer)
    device.certificate_expires = certificates.expiry(certificate)
