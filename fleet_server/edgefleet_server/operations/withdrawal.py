"""Withdraws a release: every device that has it leaves it, and none takes it again."""

from sqlmodel import select

from edgefleet_server.domain.states import State
from edgefleet_server.fleet import Work
from edgefleet_server.registry import releases
from edgefleet_server.rollouts import progress, sweeps
from edgefleet_server.store.tables.rollouts import Rollout


def withdraw(
    work: Work, name: str, version: str, signed_targets: str | None
) -> releases.ReleaseView:
    release = releases.find_release(work, name, version)
    release.withdrawn = release.withdrawn or work.now
    releases.unsign(work, release, signed_targets)
    query = select(Rollout).filter_by(model=name, version=version, reverting=False)
    for rollout in work.db.exec(query.where(Rollout.state != State.WITHDRAWN)).all():
        rollout.state, rollout.reason = State.WITHDRAWN, "The release was withdrawn."
        progress.decide(work, rollout, "withdrawn", rollout.reason)
        progress.stop_waiting(work, rollout)
    sweeps.begin(work, name, urgent=True)
    return releases.describe(work, release)
