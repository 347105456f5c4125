"""Drops a backup's orders after a restore, because they could take devices back in time."""

from msgspec.structs import replace
from sqlmodel import col, delete, select, update

from edgefleet_server.devices import assignments
from edgefleet_server.domain.states import OPEN, UNFINISHED, State, Step
from edgefleet_server.fleet import Work
from edgefleet_server.rollouts import removals
from edgefleet_server.rollouts.history import history_of, rolled_out_models, situation_of
from edgefleet_server.rollouts.situation import History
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
        restored = max(device.issued + 1, int(work.now))
        device.courses = device.courses | {
            it.model: _with_lost_orders(device, it, restored) for it in histories
        }
        device.sequence = device.issued = restored
    for history in histories:
        work.db.merge(Sweep(model=history.model))


def _with_lost_orders(device: Device, history: History, restored: int) -> LocalHistory:
    earlier = device.courses.get(history.model, LocalHistory())
    known, tick = device.issued, history.tick
    heard = device.status.serial[1] if device.status else 0
    if earlier.lost and heard < earlier.lost[1] == known:  # Untouched since an earlier restore.
        known, _, tick = earlier.lost
    return replace(earlier, lost=(known, restored, tick))


def note_lost_removal(work: Work, device: Device, model: str) -> None:
    """Keeps a model off a device that has had orders from the lost server, and now lacks it."""
    earlier, status = device.courses.get(model, LocalHistory()), device.status
    if not (earlier.lost and earlier.served and status) or model in status.models:
        return
    known, restored, tick = earlier.lost
    if not known < status.serial[1] < restored:
        return
    rollouts = history_of(work, model).rollouts.values()
    last = max((it.id for it in rollouts if it.begun_tick <= tick), default=0)
    now = replace(earlier, served=None, found=(), removed_after=last)
    device.courses = device.courses | {model: now}
    if situation_of(work, device, model).pin is None:  # One that is still seen is from later.
        device.pins = tuple(it for it in device.pins if it != model)
    if (intent := assignments.intent_of(work, device, model)) and not intent.order.remove:
        # It rests on the backup's word that the device has the model.
        assignments.drop_order(work, device, intent)
    removals.resolve_alerts(work, device, model)
