"""Withdrawing a release: every device that has it leaves it, and none takes it again."""

from sqlmodel import select

from fleet_server.devices import assignments, inventory, standing
from fleet_server.fleet import Work
from fleet_server.registry import releases
from fleet_server.rollouts import operations
from fleet_server.rollouts.states import OPEN
from fleet_server.store.tables.devices import Standing
from fleet_server.store.tables.rollouts import Rollout


def withdraw(
    work: Work, name: str, version: str, signed_targets: str | None
) -> releases.ReleaseView:
    release = releases.find_release(work, name, version)
    release.withdrawn = release.withdrawn or work.now
    releases.unsign(work, release, signed_targets)
    query = select(Rollout).where(Rollout.model == name, Rollout.version == version)
    for rollout in work.db.exec(query).all():
        if rollout.state in OPEN and not rollout.reverting:
            operations.abort(work, rollout, "The release was withdrawn.")
    wanting = set(work.db.exec(select(Standing.device).filter_by(model=name, wanted=version)))
    # Every device, because a bundle may have reached one that has never reported.
    for device in inventory.active_devices(work):
        assignments.advance(work, device)
        if device.id in wanting:
            standing.refresh(work, device)
    return releases.describe(work, release)
