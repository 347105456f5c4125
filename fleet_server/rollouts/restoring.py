"""After a restore, the backup's orders may be outdated, and must not take devices back in time."""

from sqlmodel import col, delete, select, update

from fleet_server.fleet import Work
from fleet_server.rollouts.history import rolled_out_models
from fleet_server.rollouts.states import OPEN, UNFINISHED, State, Step
from fleet_server.store.tables.devices import Device, Intent
from fleet_server.store.tables.rollouts import Member, Rollout, Sweep


def adopt_what_runs(work: Work, reason: str) -> None:
    """What each device serves then counts as found there, and earlier rollbacks move nobody."""
    work.db.exec(delete(Intent))
    stopped = col(Member.state).in_([*UNFINISHED, Step.ROLLING_BACK])
    work.db.exec(update(Member).where(stopped).values(state=Step.CANCELLED, reason=reason))
    running = col(Rollout.state).in_(OPEN)
    work.db.exec(update(Rollout).where(running).values(state=State.ABORTED, reason=reason))
    work.db.exec(update(Rollout).values(followed=False, rollback_tick=0))
    for device in work.db.exec(select(Device)):
        device.courses = {}
        # Past any attempt that the lost server gave, so that none is taken for one that failed.
        device.sequence = device.issued = max(device.issued + 1, int(work.now))
    for model in rolled_out_models(work):
        work.db.merge(Sweep(model=model))
