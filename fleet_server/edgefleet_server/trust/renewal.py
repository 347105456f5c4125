"""Keeps the metadata fresh without an operator, and asks for one when a key is off the server."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace
from sqlmodel import col, select
from tuf.api.metadata import Root

from edgefleet_ota.trust.fleet import Endpoints, fleet_of, set_fleet
from edgefleet_ota.trust.signing import LIFETIMES, Role, Signer, replace_key
from edgefleet_server.alerting.alerts import raise_alert, resolve
from edgefleet_server.fleet import Work, once
from edgefleet_server.store.tables.trust import Restoration
from edgefleet_server.trust import repository

DAY = 86_400
WARNING_SECONDS = 90 * DAY
MAX_ROOTS_LOST_IN_A_RESTORE = 64


def renew(work: Work, endpoints: Endpoints) -> None:
    """Signs again what is half way to its expiry, or names endpoints that have changed."""
    root = repository.newest(work, "root")
    moved = fleet_of(root).endpoints != endpoints
    if repository.holds(work, "root") and (moved or _is_stale(root, work.now)):
        repository.edit_root(work, lambda draft: _change(draft, endpoints=endpoints))
    if repository.holds(work, "release") and _is_stale(
        repository.newest(work, "targets"), work.now
    ):
        repository.edit_targets(work, lambda draft: None)
    watch_keys(work, endpoints)
    # Daily, so that devices and bundles always find most of its lifetime ahead of it.
    timestamp = repository.newest(work, "timestamp")
    if abs(LIFETIMES["timestamp"].total_seconds() - _seconds_left(timestamp, work.now)) > DAY:
        repository.stamp(work)


def watch_keys(work: Work, endpoints: Endpoints) -> None:
    """Keeps an alert open while a signature is needed from a key that is off the server."""
    root, targets = repository.newest(work, "root"), repository.newest(work, "targets")
    moved = "Devices have not been told the server's new address"
    needs: dict[Role, str | None] = {
        "root": moved if fleet_of(root).endpoints != endpoints else _nearing_expiry(work, root),
        "release": _nearing_expiry(work, targets),
    }
    for role, why in needs.items():
        if why:
            _ask_for_key(work, role, why, subject=role)
        else:
            resolve(work, "key_needed", subject=role)


def start_new_epoch(work: Work, signers: Sequence[Signer]) -> None:
    """Makes devices forget the versions and sequence numbers that a restore has lost."""

    def edit(root: Root) -> None:
        for role in ("snapshot", "timestamp"):
            replace_key(root, role, work.keys.new_signer().public_key)
        # From the clock, so that it also passes epochs that the backup does not know of.
        _change(root, epoch=max(fleet_of(root).epoch + 1, int(work.now)))

    repository.edit_root(work, edit, signers)
    work.db.add(Restoration(at=work.now, root_version=repository.trust(work).root_version))
    work.remembered.clear()


def supersede_lost_roots(work: Work, version: int, fingerprint: str) -> None:
    """Signs a later root for a device that holds one from after the backup."""
    ours, our_fingerprint = repository.trust(work).root_id
    if version < ours or fingerprint == our_fingerprint:
        return
    restored = last_restoration(work)
    if restored is None or version > restored.root_version + MAX_ROOTS_LOST_IN_A_RESTORE:
        return
    if not repository.holds(work, "root"):
        _ask_for_key(work, "root", f"Devices hold root {version}, and this server only {ours}")
        return
    for _ in range(ours, version + 1):
        repository.edit_root(work, lambda draft: None)


@once
def last_restoration(work: Work) -> Restoration | None:
    return work.db.exec(select(Restoration).order_by(col(Restoration.at).desc())).first()


def _change(root: Root, **changes: Any) -> None:
    set_fleet(root, replace(fleet_of(root), **changes))


def _seconds_left(signed: Any, now: float) -> float:
    return float(signed.expires.timestamp() - now)


def _is_stale(signed: Any, now: float) -> bool:
    """Whether metadata is half way to its expiry, or a wrong clock gave it too long a life."""
    lifetime = LIFETIMES[signed.type].total_seconds()
    return not lifetime / 2 <= _seconds_left(signed, now) <= lifetime + DAY


def _nearing_expiry(work: Work, signed: Any) -> str | None:
    near = _seconds_left(signed, work.now) < WARNING_SECONDS
    return f"Devices install nothing after {signed.expires:%Y-%m-%d}" if near else None


def _ask_for_key(work: Work, role: Role, why: str, subject: str = "") -> None:
    message = f"{why}. Run `edgefleet key renew {role} --key FILE`."
    raise_alert(work, "key_needed", message, subject=subject)
