"""Decides which devices are in a rollout: those selected at its start, and later ones."""

from sqlmodel import select

from edgefleet_server.alerting.alerts import resolve, resolve_all
from edgefleet_server.commands.queue import require_remote
from edgefleet_server.device_settings import documents, edits
from edgefleet_server.devices import assignments, inventory, labels, version_index
from edgefleet_server.devices.placement import POWER_LABEL
from edgefleet_server.domain.plan import Plan
from edgefleet_server.errors import ConflictError
from edgefleet_server.fleet import Work
from edgefleet_server.rollouts.reconciler import reconcile_all
from edgefleet_server.store.tables.devices import Device, Group
from edgefleet_server.store.tables.remote import Removal
from edgefleet_server.store.tables.rollouts import Rollout


def catch_up(work: Work, device: Device) -> None:
    """Reconciles a device that has enrolled, or whose name, labels or hardware have changed."""
    documents.refresh(work, device)
    reconcile_all(work, device)


def deciding_labels(work: Work) -> set[str]:
    """Returns the keys of the labels that can change what a device should run, or its settings."""
    keys = {POWER_LABEL, *labels.restricting_keys(work), *edits.deciding_labels(work)}
    for removal in work.db.exec(select(Removal)):
        keys.update(key for key, _ in removal.scope.select)
    for selector in work.db.exec(select(Group.select)):
        keys.update(selector)
    for rollout in work.db.exec(select(Rollout)):
        keys.update(rollout.plan.select, rollout.rollback_group or ())
        keys.update([labels.SITE_LABEL] if rollout.held else ())
    return keys


def approve(work: Work, device: Device) -> None:
    device.approved = True
    resolve(work, "approval", device)
    catch_up(work, device)


def revoke(work: Work, device: Device) -> None:
    """Takes a device out of the fleet, and out of the rollouts that still wait for it."""
    device.revoked, device.online_until = device.revoked or work.now, 0
    version_index.forget(work, device)
    documents.forget(work, device)
    resolve_all(work, device)
    reconcile_all(work, device)


def retire(work: Work, device: Device) -> None:
    """Has a device wipe itself when it is next heard. It is revoked once it says that it has."""
    require_remote(device, "wipe itself")
    device.retiring = True
    documents.forget(work, device)
    assignments.advance(work, device)
    reconcile_all(work, device)


def selected(work: Work, plan: Plan) -> list[str]:
    """Returns the ids that a plan selects, in the order of their names.

    Raises if there are none.
    """
    if ids := inventory.select_ids(work, plan.select, plan.group):
        return ids
    wanted = [
        *map("=".join, plan.select.items()),
        *([f"the group {plan.group}"] if plan.group else []),
    ]
    if wanted:
        raise ConflictError(
            f"No device matches {' and '.join(wanted)}. See `edgefleet device list`."
        )
    raise ConflictError("No device is enrolled. Start with `edgefleet token create`.")
