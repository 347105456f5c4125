"""Edits to the root and targets metadata.

The server makes them for the keys that it holds. For a key kept off the server the CLI makes them,
from metadata that it has checked, so that it never signs what a stolen server proposes.
"""

import copy
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from securesystemslib.signer import CryptoSigner
from tuf.api.metadata import Metadata, Root, TargetFile, Targets

from edgefleet_common.errors import InputError
from edgefleet_ota.formats import digest_of
from edgefleet_ota.trust.fleet import fleet_of, set_fleet

Signer = Any  # securesystemslib has no type annotations.
Role = Literal["root", "release", "snapshot", "timestamp", "assignment", "ca"]
Document = TypeVar("Document", Root, Targets)

ROLES: tuple[Role, ...] = get_args(Role)
TUF_ROLES = {"root": "root", "release": "targets", "snapshot": "snapshot", "timestamp": "timestamp"}
LIFETIMES = {
    "root": timedelta(days=5 * 365),
    "targets": timedelta(days=2 * 365),
    "snapshot": timedelta(days=14),
    "timestamp": timedelta(days=14),
}


def new_signer() -> Signer:
    return CryptoSigner.generate_ed25519()


def parse_signer(pem: bytes, path: Path) -> Signer:
    try:
        key = load_pem_private_key(pem, None)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot read a private key from {path}: {error}") from error
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(f"{path} is not an Ed25519 key.")
    return CryptoSigner(key)


def keyid_of(root: Root, role: Role) -> str:
    if role == "assignment":
        return fleet_of(root).assignment_keyid
    return root.roles[TUF_ROLES[role]].keyids[0]


def expiry(role: str, now: float) -> datetime:
    return datetime.fromtimestamp(int(now), timezone.utc) + LIFETIMES[role]


def successor(signed: Document, now: float) -> Document:
    """The next version, with the same content and a full lifetime."""
    following = copy.deepcopy(signed)
    following.version += 1
    following.expires = expiry(signed.type, now)
    return following


def replace_key(root: Root, role: Role, public: Any) -> None:
    """Give a role a new public key, or the CA a new certificate."""
    fleet = fleet_of(root)
    if role == "ca":
        set_fleet(root, msgspec.structs.replace(fleet, authority=public))
    elif role == "assignment":
        # Whoever held the old key may have used up its sequence numbers.
        changes = {"assignment_keyid": public.keyid, "assignment_key": public.to_dict()}
        set_fleet(root, msgspec.structs.replace(fleet, epoch=fleet.epoch + 1, **changes))
    else:
        root.revoke_key(keyid_of(root, role), TUF_ROLES[role])
        root.add_key(public, TUF_ROLES[role])


def list_manifests(targets: Targets, manifests: Mapping[str, bytes]) -> None:
    for path, data in manifests.items():
        targets.targets[path] = TargetFile(len(data), {"sha256": digest_of(data)}, path)


def unlist_release(targets: Targets, name: str, version: str) -> None:
    prefix = f"{name}/{version}/"
    targets.targets = {p: file for p, file in targets.targets.items() if not p.startswith(prefix)}


def sign(document: Metadata[Any], signers: Iterable[Signer], keyids: Iterable[str]) -> None:
    """Add a signature from each of the signers that is among `keyids`."""
    wanted = set(keyids)
    for signer in signers:
        if signer.public_key.keyid in wanted:
            document.sign(signer, append=True)
