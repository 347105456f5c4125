"""The server's half of rotating keys. The CLI drafts the new root; see `edgefleet.client.keys`."""

from typing import Any

from pydantic import BaseModel
from tuf.api.metadata import Root, Targets

from edgefleet_ota.trust.fleet import Endpoints
from edgefleet_ota.trust.signing import ROLES, TUF_ROLES, Role
from edgefleet_server.fleet import Work
from edgefleet_server.trust import repository
from edgefleet_server.trust.authority import new_authority


class KeyView(BaseModel):
    role: Role
    keyid: str
    on_server: bool
    expires: float | None  # Of the metadata that it signs.


class TrustView(BaseModel):
    keys: list[KeyView]
    epoch: int
    roots: list[str]
    targets: str
    brokers: list[str]  # As the server is set up now, which the root may not say yet.
    enrolment: str


class NewKey(BaseModel):
    keyid: str | None = None
    key: dict[str, Any] | None = None
    certificate: str | None = None  # For the CA.


class Drafts(BaseModel):
    root: str | None = None
    targets: str | None = None


def describe(work: Work, endpoints: Endpoints) -> TrustView:
    root = repository.newest(work, "root")
    expiries = {r: repository.newest(work, n).expires.timestamp() for r, n in TUF_ROLES.items()}
    keys = [
        KeyView(
            role=role,
            keyid=repository.keyid_of(root, role),
            on_server=repository.holds(work, role),
            expires=expiries.get(role),
        )
        for role in ROLES
    ]
    return TrustView(
        keys=keys,
        epoch=repository.trust(work).fleet.epoch,
        roots=repository.roots_from(work, 1),
        targets=repository.newest_text(work, "targets"),
        brokers=list(endpoints.brokers),
        enrolment=endpoints.enrolment,
    )


def make_key(work: Work, role: Role) -> NewKey:
    """Makes a key that stays on the server. It means nothing until a root names it."""
    if role == "ca":
        return NewKey(certificate=new_authority(work, repository.trust(work).fleet.authority))
    public = work.keys.new_signer().public_key
    return NewKey(keyid=public.keyid, key=public.to_dict())


def accept_drafts(work: Work, drafts: Drafts) -> None:
    repository.accept(
        work,
        repository.parse_draft(drafts.root, Root) if drafts.root else None,
        repository.parse_draft(drafts.targets, Targets) if drafts.targets else None,
    )
