"""Rollouts as the API shows them."""

from pydantic import BaseModel
from sqlmodel import col, func, select

from fleet_server.devices.inventory import is_online
from fleet_server.fleet import Work
from fleet_server.rollouts.members import members_of
from fleet_server.rollouts.states import State, Step
from fleet_server.store.tables import Member, Rollout


class RolloutView(BaseModel):
    id: int
    model: str
    version: str
    state: State
    reason: str
    wave: int  # From 1.
    waves: int
    counts: dict[Step, int]
    created: float


class MemberView(BaseModel):
    name: str
    state: Step
    reason: str
    bytes_received: int
    wave: int
    target: str | None
    online: bool


class RolloutDetail(RolloutView):
    devices: list[MemberView]


def list_rollouts(work: Work) -> list[RolloutView]:
    query = select(Rollout).order_by(col(Rollout.id).desc())
    return [summary(work, rollout) for rollout in work.db.exec(query)]


def summary(work: Work, rollout: Rollout) -> RolloutView:
    query = select(Member.state, func.count()).where(Member.rollout == rollout.id)
    counts = {Step(step): count for step, count in work.db.exec(query.group_by(Member.state))}
    return RolloutView(
        id=rollout.id,
        model=rollout.model,
        version=rollout.version,
        state=State(rollout.state),
        reason=rollout.reason,
        wave=rollout.wave + 1,
        waves=rollout.waves,
        counts=counts,
        created=rollout.created,
    )


def detail(work: Work, rollout: Rollout) -> RolloutDetail:
    devices = [
        MemberView(
            name=device.name,
            state=Step(member.state),
            reason=member.reason,
            bytes_received=member.bytes_earlier + member.bytes_now,
            wave=member.wave + 1,
            target=member.target,
            online=is_online(device, work.now),
        )
        for member, device in members_of(work, rollout)
    ]
    return RolloutDetail(**dict(summary(work, rollout)), devices=devices)
