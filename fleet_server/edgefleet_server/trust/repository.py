"""The TUF repository. Its metadata lives in the database, so it changes with what it describes.

Whoever drafts a root or a list of targets, the server adds the signatures that it can, and stores
the draft only if a device would accept it.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from sqlmodel import col, delete, select
from tuf.api.exceptions import RepositoryError
from tuf.api.metadata import Metadata, MetaFile, Root, Snapshot, Targets, Timestamp

from edgefleet_common.errors import InputError
from edgefleet_ota.tls import fingerprint
from edgefleet_ota.trust import signing
from edgefleet_ota.trust.client import Trust
from edgefleet_ota.trust.envelope import Envelope, seal
from edgefleet_ota.trust.fleet import Endpoints, FleetInfo, fleet_of, set_fleet
from edgefleet_ota.trust.signing import ROLES, TUF_ROLES, Role, Signer, expiry, successor
from edgefleet_server.errors import ConflictError, KeyAbsentError
from edgefleet_server.fleet import Work, once
from edgefleet_server.store.tables.trust import SignedMetadata
from edgefleet_server.trust.authority import chain_of, new_authority

KEPT_VERSIONS = 8  # Of all but the root. A device in mid-refresh may ask for a recent one.
ONLINE_ROLES: tuple[Role, ...] = ("snapshot", "timestamp", "assignment", "ca")


def stored(work: Work, role: str, version: int | None = None) -> SignedMetadata | None:
    """Returns a role's metadata in some version, by default the newest."""
    if version is not None:
        return work.db.get(SignedMetadata, (role, version))
    query = select(SignedMetadata).where(SignedMetadata.role == role)
    return work.db.exec(query.order_by(col(SignedMetadata.version).desc()).limit(1)).first()


def newest_text(work: Work, role: str) -> str:
    row = stored(work, role)
    assert row is not None
    return row.text


def newest(work: Work, role: str) -> Any:
    return Metadata.from_bytes(newest_text(work, role).encode()).signed


def roots_from(work: Work, version: int) -> list[str]:
    query = select(SignedMetadata.text).where(
        SignedMetadata.role == "root", SignedMetadata.version >= version
    )
    return list(work.db.exec(query.order_by(col(SignedMetadata.version))))


@once
def trust(work: Work) -> Trust:
    """Returns the newest root, as a device would see it."""
    return _parsed(newest_text(work, "root"))


def sealed(work: Work, statement: object) -> Envelope:
    return seal(statement, work.keys.signer(trust(work).fleet.assignment_keyid))


def keyid_of(root: Root, role: Role) -> str:
    return fingerprint(fleet_of(root).authority) if role == "ca" else signing.keyid_of(root, role)


def holds(work: Work, role: Role) -> bool:
    return work.keys.holds(keyid_of(newest(work, "root"), role))


def create(work: Work, endpoints: Endpoints) -> None:
    root = Root(expires=expiry("root", work.now))
    for name in TUF_ROLES.values():
        root.add_key(work.keys.new_signer().public_key, name)
    key = work.keys.new_signer().public_key
    fleet = FleetInfo(
        epoch=1,
        assignment_keyid=key.keyid,
        assignment_key=key.to_dict(),
        authority=new_authority(work, None),
        endpoints=endpoints,
    )
    set_fleet(root, fleet)
    _store(work, Metadata(root), [root])
    _store(work, Metadata(Targets(expires=expiry("targets", work.now))), [root])
    stamp(work)


def edit_root(work: Work, edit: Callable[[Root], None], signers: Sequence[Signer] = ()) -> None:
    draft = Metadata(successor(before := newest(work, "root"), work.now))
    edit(draft.signed)
    signing.sign(draft, signers, before.roles["root"].keyids)
    accept(work, root=draft)


def edit_targets(work: Work, edit: Callable[[Targets], None]) -> None:
    draft = Metadata(successor(newest(work, "targets"), work.now))
    edit(draft.signed)
    accept(work, targets=draft)


def accept(
    work: Work, root: Metadata[Root] | None = None, targets: Metadata[Targets] | None = None
) -> None:
    before = in_force = newest(work, "root")
    if root:
        in_force = root.signed
        _check_root(work, before, in_force)
        _store(work, root, [before, in_force])
        if not targets and keyid_of(before, "release") != keyid_of(in_force, "release"):
            targets = Metadata(successor(newest(work, "targets"), work.now))
    if targets:
        _store(work, targets, [in_force])
    stamp(work)


def stamp(work: Work) -> None:
    """Signs a fresh snapshot and timestamp over the newest targets."""
    root, row = newest(work, "root"), stored(work, "targets")
    assert row is not None
    # With its hash: after a restore, a device may hold other targets of the same version.
    meta = {"targets.json": MetaFile.from_data(row.version, row.text.encode(), ["sha256"])}
    version = last.version + 1 if (last := stored(work, "snapshot")) else 1
    snapshot = Snapshot(version, expires=expiry("snapshot", work.now), meta=meta)
    text = _store(work, Metadata(snapshot), [root])
    pointer = MetaFile.from_data(version, text, ["sha256"])
    timestamp = Timestamp(version, expires=expiry("timestamp", work.now), snapshot_meta=pointer)
    _store(work, Metadata(timestamp), [root])


def parse_draft(text: str, kind: type[signing.Document]) -> Metadata[signing.Document]:
    try:
        draft: Metadata[signing.Document] = Metadata.from_bytes(text.encode())
    except RepositoryError as error:
        raise InputError(f"That is not TUF metadata: {error.__cause__}") from error
    if not isinstance(draft.signed, kind):
        raise InputError(f"That is not {kind.type} metadata.")
    return draft


def forget_old_keys(work: Work) -> None:
    """Deletes the keys that the root no longer names, except those of earlier CAs.

    Call it in a transaction of its own, so that only a committed root can cost a key.
    """
    root = newest(work, "root")
    authorities = {it.fingerprint for it in chain_of(work, fleet_of(root).authority)}
    work.keys.keep_only({keyid_of(root, role) for role in ROLES} | authorities)


def _check_root(work: Work, before: Root, after: Root) -> None:
    if fleet_of(after).epoch < fleet_of(before).epoch:
        raise InputError("A new root cannot lower the epoch.")
    if any(len(role.keyids) != 1 or role.threshold != 1 for role in after.roles.values()):
        raise InputError("Each role has exactly one key.")
    for role in ONLINE_ROLES:
        if not work.keys.holds(keyid_of(after, role)):
            raise ConflictError(f"The server must hold the {role} key that the new root names.")


def _store(work: Work, draft: Metadata[Any], roots: list[Root]) -> bytes:
    role, version = draft.signed.type, draft.signed.version
    last = stored(work, role)
    if version != (last.version if last else 0) + 1:
        raise ConflictError(f"The {role} metadata changed meanwhile. Run the command again.")
    keyids = {keyid for root in roots for keyid in root.roles[role].keyids}
    signing.sign(draft, map(work.keys.signer, filter(work.keys.holds, keyids)), keyids)
    for root in roots:
        if not root.get_verification_result(role, draft.signed_bytes, draft.signatures):
            raise KeyAbsentError("release" if role == "targets" else role)
    data = draft.to_bytes()
    work.db.add(SignedMetadata(role=role, version=version, text=data.decode()))
    work.remembered.clear()
    if role != "root":
        old = col(SignedMetadata.version) <= version - KEPT_VERSIONS
        work.db.exec(delete(SignedMetadata).where(col(SignedMetadata.role) == role, old))
    return data


@lru_cache(maxsize=4)
def _parsed(root: str) -> Trust:
    return Trust(root)
