"""Gives a rollout's orders when they are due: by wave, maintenance window and download limit."""

from collections import defaultdict
from functools import cache
from typing import Any

from sqlalchemy import select
from sqlmodel import col, update

from fleet_server.devices.placement import Placer
from fleet_server.fleet import Work
from fleet_server.rollouts import members, windows
from fleet_server.rollouts.members import at, members_of
from fleet_server.rollouts.states import Step
from fleet_server.store.bulk import slices
from fleet_server.store.tables.devices import Device
from fleet_server.store.tables.rollouts import Member, Rollout


def order_due(work: Work, rollout: Rollout, *among: Any) -> None:
    """Under a window or a limit, only devices that are online are ordered: others would be late."""
    plan = rollout.plan
    pending: tuple[Any, ...] = (at(Step.PENDING), Member.wave <= rollout.wave, *among)
    if plan.is_paced:
        gone = (at(Step.WAITING), Device.online_until <= work.now, *among)
        for member, device in members_of(work, rollout, *gone):
            members.call_off(work, rollout, member, device, Step.PENDING, "")
        due = _whose_turn(work, rollout, *pending)
    else:
        query = select(col(Member.device)).filter_by(rollout=rollout.id).where(*pending)
        due = list(work.db.scalars(query))
    placer = None
    for some in slices(due):
        placer = placer or Placer(work, rollout.model, rollout.version, plan.limits)
        for member, device in members_of(work, rollout, col(Member.device).in_(some)):
            members.order_install(work, rollout, member, device, placer)


def _whose_turn(work: Work, rollout: Rollout, *pending: Any) -> list[str]:
    """The others are told why they wait."""
    plan, online = rollout.plan, col(Device.online_until) > work.now
    why_closed = cache(lambda zone: windows.why_closed(plan.windows, zone, work.now))
    busy = members.count(work, rollout, at(Step.WAITING, Step.DOWNLOADING), online)
    query = select(col(Device.id), col(Device.labels), online, col(Member.reason))
    query = query.join_from(Member, Device).where(col(Member.rollout) == rollout.id, *pending)
    due: list[str] = []
    news = defaultdict(list)
    for device, labels, is_online, told in work.db.execute(query.order_by(col(Device.name))):
        reason = why_closed(labels.get(windows.TIMEZONE_LABEL, plan.timezone))
        if not reason and plan.max_downloads and busy + len(due) >= plan.max_downloads:
            reason = f"It waits its turn: {plan.max_downloads} may download at once."
        if not reason and is_online:
            due.append(device)
        elif reason and reason != told:
            news[reason].append(device)
    for reason, devices in news.items():
        for some in slices(devices):
            chosen = update(Member).filter_by(rollout=rollout.id)
            work.db.exec(chosen.where(col(Member.device).in_(some)).values(reason=reason))
    return due
