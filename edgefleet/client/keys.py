"""Rotating and renewing keys.

The next metadata is drafted here, from metadata that has been checked here. So a key that is kept
off the server never signs what a stolen server proposes.
"""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from securesystemslib.signer import Key
from tuf.api.metadata import Metadata, Root, Targets

from edgefleet.client.http import Api, Document, given
from edgefleet_common.durable import AnyPath
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_common.passphrases import VARIABLE
from edgefleet_ota.errors import UntrustedError
from edgefleet_ota.trust import signing
from edgefleet_ota.trust.client import Trust, with_roots
from edgefleet_ota.trust.fleet import Endpoints, fleet_of, set_fleet
from edgefleet_ota.trust.key_files import read_signer, write_signer
from edgefleet_ota.trust.signing import ROLES, Role, Signer, keyid_of, successor

OFFLINE_ROLES = ("root", "release")


@dataclass(frozen=True)
class _Checked:
    root: Root
    targets: Targets
    on_server: dict[str, bool]
    endpoints: Endpoints
    signers: list[Signer]

    def require(self, role: Role) -> None:
        ours = {signer.public_key.keyid for signer in self.signers}
        if not self.on_server[role] and keyid_of(self.root, role) not in ours:
            raise EdgefleetError(
                f"The {role} key is kept off the server. Give its file with --key."
            )


class Keys(Api):
    def list_keys(self) -> list[Document]:
        return list(self._call("GET", "trust")["keys"])

    def endpoints(self) -> Document:
        """Return where the server is set up to be reached. `renew_key("root")` signs this."""
        view = self._call("GET", "trust")
        return {"brokers": view["brokers"], "enrolment": view["enrolment"]}

    def rotate_key(
        self,
        role: str,
        *,
        keys: Sequence[AnyPath] = (),
        out: AnyPath | None = None,
        passphrase: str | None = None,
    ) -> Document:
        """Replace a role's key. With `out`, the new one is written there and kept off the server.

        `keys` are the files of those that are kept off it now. `passphrase`, or else
        EDGEFLEET_PASSPHRASE, opens those that are locked, and locks the new one.
        """
        chosen = _role(role, OFFLINE_ROLES if out else ROLES)
        held = self._checked(keys, passphrase)
        held.require("root")
        if out:
            held.signers.append(new := _new_key_file(Path(out), _or_variable(passphrase)))
            public = new.public_key
        else:
            made = self._call("POST", "trust", "keys", chosen)
            public = made["certificate"] or Key.from_dict(made["keyid"], made["key"])
        root = successor(held.root, time.time())
        signing.replace_key(root, chosen, public)
        keyids = [keyid_of(held.root, "root"), keyid_of(root, "root")]
        drafts = {"root": _signed(root, held.signers, keyids)}
        if chosen == "release":
            targets = successor(held.targets, time.time())
            drafts["targets"] = _signed(targets, held.signers, [keyid_of(root, "release")])
        return self._submit(chosen, drafts)

    def renew_key(
        self, role: str, *, keys: Sequence[AnyPath] = (), passphrase: str | None = None
    ) -> Document:
        """Sign the root or the list of releases again, for a full lifetime."""
        if (chosen := _role(role, OFFLINE_ROLES)) == "release":
            return self._submit(
                chosen, {"targets": self._next_targets(keys, passphrase, lambda draft: None)}
            )
        held = self._checked(keys, passphrase)
        held.require("root")
        root = successor(held.root, time.time())
        set_fleet(root, replace(fleet_of(root), endpoints=held.endpoints))
        return self._submit(chosen, {"root": _signed(root, held.signers, [keyid_of(root, "root")])})

    def _next_targets(
        self, keys: Sequence[AnyPath], passphrase: str | None, edit: Callable[[Targets], None]
    ) -> str:
        held = self._checked(keys, passphrase)
        held.require("release")
        edit(targets := successor(held.targets, time.time()))
        return _signed(targets, held.signers, [keyid_of(held.root, "release")])

    def _submit(self, role: Role, drafts: dict[str, str]) -> Document:
        view = self._call("PUT", "trust", json=given(**drafts))
        return dict(next(key for key in view["keys"] if key["role"] == role))

    def _checked(self, keys: Sequence[AnyPath], passphrase: str | None) -> _Checked:
        signers = [read_signer(Path(path), _or_variable(passphrase)) for path in keys]
        view = self._call("GET", "trust")
        first, *later = view["roots"]
        trust = with_roots(Trust(first), (text.encode() for text in later))
        root = Metadata[Root].from_bytes(trust.root.encode()).signed
        targets = Metadata[Targets].from_bytes(view["targets"].encode())
        if not root.get_verification_result("targets", targets.signed_bytes, targets.signatures):
            raise UntrustedError("The server's list of releases is not signed by the release key.")
        in_use = {keyid_of(root, "root"), keyid_of(root, "release")}
        for path, signer in zip(keys, signers, strict=True):
            if signer.public_key.keyid not in in_use:
                raise InputError(f"{path} is neither this fleet's root key nor its release key.")
        on_server = {key["role"]: key["on_server"] for key in view["keys"]}
        endpoints = Endpoints(tuple(view["brokers"]), view["enrolment"])
        return _Checked(root, targets.signed, on_server, endpoints, signers)


def _role(name: str, allowed: Sequence[str]) -> Role:
    if found := [role for role in ROLES if role == name.lower() and role in allowed]:
        return found[0]
    raise InputError(f"The role must be one of {', '.join(allowed)} here, not {name!r}.")


def _or_variable(passphrase: str | None) -> str | None:
    return os.environ.get(VARIABLE) if passphrase is None else passphrase


def _new_key_file(path: Path, passphrase: str | None) -> Signer:
    """Writes a new key before any root names it, so that no crash can lose a key in force."""
    if path.exists():
        raise InputError(f"{path} exists, and may be a key in use. Choose another name.")
    signer = signing.new_signer()
    write_signer(path, signer, passphrase)
    return signer


def _signed(document: Any, signers: Sequence[Signer], keyids: Sequence[str]) -> str:
    signing.sign(draft := Metadata(document), signers, keyids)
    return draft.to_bytes().decode()
