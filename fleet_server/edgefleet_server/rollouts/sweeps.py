"""Takes the reconciler through the fleet after a change to a model's history, in short batches.

What was taken back goes first, and devices that are online before the rest. A device that connects
meanwhile is reconciled as it speaks. The place is stored, so a restart goes on from it.
"""

import math
import time

from sqlmodel import col, select

from edgefleet_server.batches import AIM_SECONDS, MIN_SIZE
from edgefleet_server.devices import inventory
from edgefleet_server.fleet import Work, once
from edgefleet_server.rollouts.history import history_of
from edgefleet_server.rollouts.reconciler import reconcile
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.rollouts import Sweep

MAX_DEVICES, MAX_MEMBERS = 250, 3000  # In one transaction.
ONLINE_SECONDS = 0.4  # For a batch of online devices, since finding who is online is costly.


def begin(work: Work, model: str, *, urgent: bool = False) -> None:
    """Starts a sweep and runs its first batch, so that a small fleet is done at once."""
    work.remembered.clear()
    earlier = work.db.get(Sweep, model)
    sweep = work.db.merge(Sweep(model=model, urgent=urgent or bool(earlier and earlier.urgent)))
    is_small = len(work.db.exec(select(Device.id).limit(MAX_DEVICES + 1)).all()) <= MAX_DEVICES
    sweep.online_only = not is_small
    work.db.flush()
    advance(work, sweep, math.inf if is_small else AIM_SECONDS)
    work.begins_sweep |= sweep.online_only


def next_sweep(work: Work) -> Sweep | None:
    order = (col(Sweep.urgent) & col(Sweep.online_only), col(Sweep.online_only), col(Sweep.urgent))
    return work.db.exec(select(Sweep).order_by(*(it.desc() for it in order))).first()


def advance(work: Work, sweep: Sweep, seconds: float) -> None:
    """Reconciles the next batch, which is cut to take about `seconds`."""
    deadline = time.monotonic() + seconds
    rollouts = len(history_of(work, sweep.model).rollouts)
    most = min(MAX_DEVICES, max(10, MAX_MEMBERS // max(rollouts, 1)))
    query = select(Device.id).where(Device.id > sweep.after).order_by(Device.id).limit(most + 1)
    ids = work.db.exec(
        query.where(Device.online_until > work.now) if sweep.online_only else query
    ).all()
    done, size = 0, MIN_SIZE
    while some := ids[done : min(most, done + size)]:
        began = time.monotonic()
        for device in inventory.load(work, some):
            reconcile(work, device, sweep.model)
        work.db.flush()  # Now, so that its time counts.
        done, now = done + len(some), time.monotonic()
        if (fitting := len(some) * (deadline - now) / max(now - began, 1e-6)) < MIN_SIZE:
            break
        size = int(min(fitting, 4 * MIN_SIZE))
    if len(ids) > done:
        sweep.after = ids[done - 1]
    elif sweep.online_only:
        sweep.online_only, sweep.after = False, ""
    else:
        work.db.delete(sweep)


@once
def under_way(work: Work) -> list[str]:
    """Returns the models for which some device may not have been reconciled yet."""
    return list(work.db.exec(select(Sweep.model)))
