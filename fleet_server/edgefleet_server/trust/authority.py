"""The fleet's CA. The root metadata says which one is in force.

Each CA is endorsed by the one before it. The server shows that whole chain, so a device that
slept through rotations still knows it. The broker takes only certificates from the CA in force,
so an old CA's key opens nothing there. The server keeps that key, because a device with no
network still encrypts its reports to it.
"""

from edgefleet_ota.tls import fingerprint
from edgefleet_server.errors import UnknownError
from edgefleet_server.fleet import Work
from edgefleet_server.store.tables.trust import Authority
from edgefleet_server.trust.certificates import Issuer, private_pem


def new_authority(work: Work, predecessor: str | None) -> str:
    """Makes a CA and returns its certificate. It takes effect once a root names it."""
    new = Issuer.new()
    certificate = new.certify_authority(new)
    row = Authority(fingerprint=fingerprint(certificate), certificate=certificate)
    if predecessor:
        row.predecessor = fingerprint(predecessor)
        row.endorsement = issuer(work, predecessor).certify_authority(new)
    work.keys.save(row.fingerprint, private_pem(new.key))
    work.db.add(row)
    return certificate


def issuer(work: Work, certificate: str) -> Issuer:
    return Issuer.load(certificate, work.keys.read(fingerprint(certificate)))


def key_to_reports(work: Work, authority: str) -> str:
    """Returns the private key of the CA with that fingerprint, which may have been replaced."""
    if work.db.get(Authority, authority) is None:
        raise UnknownError("The report is from another fleet, or it is damaged.")
    if not work.keys.holds(authority):
        raise UnknownError(
            "The report is encrypted to a CA whose key this server no longer has. Install a new "
            "bundle on the device, and write the report again. The device still has all of it."
        )
    return work.keys.read(authority).decode()


def chain_of(work: Work, certificate: str) -> list[Authority]:
    """Returns this CA, and then each one before it."""
    rows = [work.db.get_one(Authority, fingerprint(certificate))]
    while rows[-1].predecessor:
        rows.append(work.db.get_one(Authority, rows[-1].predecessor))
    return rows
