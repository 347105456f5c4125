"""Simulated devices leave the fleet when their simulation ends, so that no rollout waits for them.

Each proves that it holds its own key. A real device cannot leave: only an operator revokes it.
"""

from collections.abc import Sequence

from edgefleet_ota.leaving import SIMULATED, LeaveRequest, is_signed_by
from edgefleet_server.batches import in_batches
from edgefleet_server.devices import inventory
from edgefleet_server.errors import DeniedError
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.governance import audit
from edgefleet_server.rollouts import audience
from edgefleet_server.store.tables.devices import Device


def leave(fleet: Fleet, request: LeaveRequest) -> None:
    """Revokes all the devices in the request, or none if any may not leave.

    A repeat is harmless.
    """
    with fleet.read() as work:
        columns = (Device.name, Device.public_key, Device.revoked, Device.labels)
        devices = list(inventory.load(work, request.signatures, *columns))
        for it in devices:
            if not is_signed_by(it.id, request.signatures[it.id], it.public_key):
                raise DeniedError("That request was not signed by the device that it names.")
            if not it.revoked and not SIMULATED.items() <= it.labels.items():
                raise DeniedError(f"{it.name} is not simulated, so only an operator can revoke it.")
        ids = [it.id for it in devices if not it.revoked]
    in_batches(fleet, ids, _revoke)


def _revoke(work: Work, ids: Sequence[str]) -> int:
    devices = [it for it in inventory.load(work, ids) if not it.revoked]
    for it in devices:
        audience.revoke(work, it)
        audit.record(work, f"device:{it.name}", "leave", it.name, it.id)
    return len(devices)
