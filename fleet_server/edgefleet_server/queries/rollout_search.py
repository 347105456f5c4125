"""Lists rollouts, and the devices and decisions of one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement
from sqlmodel import col, func, select

from edgefleet_server.domain.states import OPEN, State, Step
from edgefleet_server.fleet import Work
from edgefleet_server.store.results import Results
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.rollouts import Decision, Member, Rollout

_NEWEST_FIRST = select(Rollout).order_by(col(Rollout.id).desc())


@dataclass
class Cause:
    step: str
    reason: str
    example: str
    devices: int = 0


def matching(work: Work, model: str = "", state: State | None = None) -> Results[Rollout]:
    """Finds rollouts, newest first."""
    query = _NEWEST_FIRST.where(Rollout.model == model) if model else _NEWEST_FIRST
    return Results(work.db, query.where(_is_in(state)) if state else query)


def unfinished(work: Work) -> Results[Rollout]:
    """Finds the rollouts that are open or are being rolled back, newest first."""
    going_back = col(Rollout.reverting) & (col(Rollout.state) != State.ROLLED_BACK)
    return Results(work.db, _NEWEST_FIRST.where(col(Rollout.state).in_(OPEN) | going_back))


def of_release(work: Work, model: str, version: str) -> Results[Rollout]:
    return Results(work.db, _NEWEST_FIRST.filter_by(model=model, version=version))


def of_device(work: Work, device: str, limit: int) -> Sequence[tuple[Member, Rollout]]:
    query = select(Member, Rollout).join(Rollout).where(Member.device == device)
    return work.db.exec(query.order_by(col(Rollout.id).desc()).limit(limit)).all()


def model_names(work: Work) -> Sequence[str]:
    return work.db.exec(select(Rollout.model).distinct().order_by(Rollout.model)).all()


def decisions(work: Work, rollout: Rollout, *, newest_first: bool = False) -> Results[Decision]:
    query, order = select(Decision).where(Decision.rollout == rollout.id), col(Decision.id)
    return Results(work.db, query.order_by(order.desc() if newest_first else order))


def member_ids(work: Work, rollout: Rollout, step: Step | None) -> Results[str]:
    """Finds a rollout's devices, by wave and then by name."""
    ids = select(Member.device).join(Device).where(Member.rollout == rollout.id)
    ids = ids.where(Member.state == str(step)) if step else ids
    return Results(work.db, ids.order_by(col(Member.wave), Device.name))


def member(work: Work, rollout: Rollout, device: str) -> Member:
    return work.db.get_one(Member, (rollout.id, device))


def causes_of(work: Work, rollout: Rollout, limit: int) -> list[Cause]:
    """Groups failed and skipped devices by their reasons, ignoring the numbers in those."""
    query = select(Member.state, Member.reason, func.count(), func.min(Member.device))
    query = query.where(
        Member.rollout == rollout.id, col(Member.state).in_([Step.FAILED, Step.SKIPPED])
    )
    causes: dict[tuple[str, str], Cause] = {}
    for step, reason, count, example in work.db.exec(query.group_by(Member.state, Member.reason)):
        key = (step, re.sub(r"\b\d[\d.,]*", "", reason))
        causes.setdefault(key, Cause(step, reason, example)).devices += count
    worst = sorted(causes.values(), key=lambda it: (it.step != Step.FAILED, -it.devices))[:limit]
    for cause in worst:
        cause.example = work.db.get_one(Device, cause.example).name
    return worst


def _is_in(state: State) -> ColumnElement[bool]:
    """Matches rollouts in a state. One that a gate halted and rolled back counts as both."""
    if state != State.HALTED:
        return col(Rollout.state) == state
    verbs = select(Decision.action).where(Decision.rollout == Rollout.id)
    verbs = verbs.where(col(Decision.action).in_(["halt", "resume", "retry"]))
    last = verbs.order_by(col(Decision.id).desc()).limit(1).scalar_subquery()
    return (col(Rollout.state) == state) | (col(Rollout.reverting) & (last == "halt"))
