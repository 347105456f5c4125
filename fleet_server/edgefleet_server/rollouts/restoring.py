"""Drops a backup's orders after a restore, because they could take devices back in time."""

from msgspec.structs import replace
from sqlmodel import col, delete, select, update

from edgefleet_server.domain.states import OPEN, UNFINISHED, State, Step
from edgefleet_server.fleet import Work
from edgefleet_server.rollouts.history import history_of, rolled_out_models
from edgefleet_server.store.tables.devices import Device, Intent, LocalHistory
from edgefleet_server.store.tables.rollouts import Member, Rollout, Sweep


def adopt_what_runs(work: Work, reason: str) -> None:
    """Lets devices keep what they run, except what the backup knows to be taken back."""
    work.db.exec(delete(Intent))
    stopped = col(Member.state).in_(UNFINISHED)
    work.db.exec(update(Member).where(stopped).values(state=Step.CANCELLED, reason=reason))
    running = col(Rollout.state).in_(OPEN)
    work.db.exec(update(Rollout).where(running).values(state=State.ABORTED, reason=reason))
    work.db.exec(update(Rollout).values(followed=False))
    histories = [history_of(work, it) for it in rolled_out_models(work)]
    for device in work.db.exec(select(Device)):
        # Past any attempt that the lost server gave, so that none is taken for one that failed.
        known, restored = device.issued, max(device.issued + 1, int(work.now))
        device.sequence = device.issued = restored
        device.courses = device.courses | {
            it.model: replace(
                device.courses.get(it.model, LocalHistory()), lost=(known, restored, it.tick)
            )
            for it in histories
        }
    for history in histories:
        work.db.merge(Sweep(model=history.model))


def note_lost_removal(work: Work, device: Device, model: str) -> None:
    """Keeps a model off a device that has had orders from the lost server, and now lacks it."""
    earlier, status = device.courses.get(model, LocalHistory()), device.status
    if not (earlier.lost and earlier.served and status) or model in status.models:
        return
    known, restored, tick = earlier.lost
    if known < status.serial[1] < restored:
        rollouts = history_of(work, model).rollouts.values()
        last = max((it.id for it in rollouts if it.begun_tick <= tick), default=0)
        now = replace(earlier, served=None, found=(), removed_after=last)
        device.courses = device.courses | {model: now}
        device.pins = tuple(it for it in device.pins if it != model)
