"""Decides which devices may start, in a rollout with maintenance windows or a limit on downloads.

Only devices that are online get a turn, because the others would be late for it.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

from sqlalchemy import select
from sqlmodel import col, update

from edgefleet_server.batches import in_batches
from edgefleet_server.devices import inventory
from edgefleet_server.domain.states import Step
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.rollouts import members, windows
from edgefleet_server.rollouts.members import at
from edgefleet_server.rollouts.reconciler import reconcile
from edgefleet_server.store.bulk import slices
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.rollouts import Member, Rollout


class Turns(NamedTuple):
    due: list[str]
    gone: list[str]  # Offline before they heard of their turn, which they lose.
    news: dict[str, list[str]]  # The others, by their new reason for waiting.


def whose_turn(work: Work, rollout: Rollout) -> Turns:
    plan, online = rollout.plan, col(Device.online_until) > work.now
    why_closed = cache(lambda zone: windows.why_closed(plan.windows, zone, work.now))
    busy = members.count(work, rollout, at(Step.WAITING, Step.DOWNLOADING), online)
    ours = select(col(Device.id)).join_from(Member, Device).where(col(Member.rollout) == rollout.id)
    turns = Turns(
        [], list(work.db.scalars(ours.where(at(Step.WAITING), ~online))), defaultdict(list)
    )
    query = ours.add_columns(col(Device.labels), online, col(Member.reason))
    query = query.where(at(Step.PENDING), col(Member.wave) <= rollout.wave)
    for device, labels, is_online, told in work.db.execute(query.order_by(col(Device.name))):
        reason = why_closed(labels.get(windows.TIMEZONE_LABEL, plan.timezone))
        if not reason and plan.max_downloads and busy + len(turns.due) >= plan.max_downloads:
            reason = f"It waits its turn: {plan.max_downloads} may download at once."
        if not reason and is_online:
            turns.due.append(device)
        elif reason and reason != told:
            turns.news[reason].append(device)
    return turns


def give_turns(fleet: Fleet, rollout: Rollout, turns: Turns) -> None:
    def pass_on(work: Work, ids: Sequence[str], turn: int | None) -> int:
        for device in inventory.load(work, ids):
            reconcile(work, device, rollout.model, turn)
        return len(ids)

    in_batches(fleet, turns.gone, partial(pass_on, turn=None))
    in_batches(fleet, turns.due, partial(pass_on, turn=rollout.id))
    for reason, ids in turns.news.items():
        for some in slices(ids):
            with fleet.write() as work:
                chosen = update(Member).filter_by(rollout=rollout.id).where(at(Step.PENDING))
                work.db.exec(chosen.where(col(Member.device).in_(some)).values(reason=reason))
