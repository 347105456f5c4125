"""Reads the counts of a rollout's cameras for the judge.

It reads the last hours of a sample of devices, so its cost does not grow with the fleet.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from sqlalchemy import case, func, select

from edgefleet_server.domain.doors import (
    DAY,
    DAYS,
    HOUR,
    LEAD_SECONDS,
    MINUTE,
    QUARTER,
    Door,
    Seen,
    total,
)
from edgefleet_server.domain.states import Step
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring.rollups import start_of
from edgefleet_server.rollouts.gates.cohort import NO_DOORS, Doors
from edgefleet_server.store.bulk import table_of
from edgefleet_server.store.tables.cameras import CamerasOfDevice, RuleCount
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.rollouts import Decision, Member, Rollout
from edgefleet_targets.tracking.rules import Direction

WINDOW_SECONDS = 6 * HOUR
SAMPLED = 50  # Updated devices of each target, and as many waiting ones in all.

_COUNT, _MEMBER, _DEVICE = table_of(RuleCount).c, table_of(Member).c, table_of(Device).c
_DECISION = table_of(Decision).c

Key = tuple[str, str, str, str]  # A device, camera, rule and setup.
Sides = dict[str, dict[int, Seen]]  # Under old, new and past, as `Door` has them.


def observe(work: Work, rollout: Rollout) -> Doors:
    since = start_of(max(rollout.created - LEAD_SECONDS, work.now - WINDOW_SECONDS), QUARTER)
    members = _sample(work, rollout, since) if rollout.plan.watches_traffic else {}
    if not any(it.state == Step.UPDATED for it in members.values()):
        return NO_DOORS
    parts: dict[Key, Sides] = defaultdict(lambda: defaultdict(dict))
    again = _tried_again(work, rollout)
    for *key, is_new, at, events, seconds in _rows(work, rollout, list(members), since):
        side = "past" if at < since else "new" if is_new else "old"
        if events is not None and not (is_new and at < max(since, again)):
            parts[key[0], key[1], key[2], key[3]][side][at] = Seen(float(events), seconds)
    updated, waiting = list[Door](), list[Door]()
    for device, camera, rule, setup in _busiest(parts):
        member, it = members[device], parts[device, camera, rule, setup]
        about = member.name, f"{camera}/{rule}", member.target, member.wave
        door = Door(*about, old=it["old"], new=it["new"], past=it["past"])
        (updated if member.state == Step.UPDATED and door.new else waiting).append(door)
    return Doors(work.now, updated, waiting)


def _sample(work: Work, rollout: Rollout, since: int) -> dict[str, Any]:
    """Chooses devices that count with the model, from the latest wave back."""
    counting = select(_COUNT.start).where(
        _COUNT.device == _MEMBER.device,
        _COUNT.span == MINUTE,
        _COUNT.start >= since,
        _COUNT.model == rollout.model,
    )
    kind = case((_MEMBER.state == Step.UPDATED, _MEMBER.target), else_="")
    place = func.row_number().over(
        partition_by=kind, order_by=(_MEMBER.wave.desc(), _MEMBER.device)
    )
    ranked = (
        select(*_MEMBER["device", "target", "wave", "state"], _DEVICE.name, place.label("place"))
        .join_from(CamerasOfDevice, Device)
        .join(Member)
        .where(_MEMBER.rollout == rollout.id, _MEMBER.state.in_([Step.UPDATED, Step.PENDING]))
        .where(_DEVICE.revoked.is_(None), counting.exists())
        .subquery()
    )
    rows = work.db.connection().execute(select(ranked).where(ranked.c.place <= SAMPLED))
    return {it.device: it for it in rows}


def _tried_again(work: Work, rollout: Rollout) -> float:
    """Returns when an operator last had the gates start afresh, or 0."""
    query = select(func.max(_DECISION.at)).where(
        _DECISION.rollout == rollout.id, _DECISION.action.in_(["retry", "resume"])
    )
    return (rollout.member_tick and work.db.connection().execute(query).scalar()) or 0


def _rows(work: Work, rollout: Rollout, devices: Sequence[str], since: int) -> Iterator[Any]:
    """Yields a line's crossings or a zone's entries: today's by minute, and earlier by quarter."""
    until = start_of(work.now, QUARTER) + QUARTER - 1
    at = case((_COUNT.start >= since, _COUNT.start), else_=_COUNT.start - _COUNT.start % QUARTER)
    for ago in range(0, (DAYS + 1) * DAY, DAY):
        rows = (
            select(*_COUNT["device", "camera", "rule", "setup"])
            .add_columns((_COUNT.version == rollout.version).label("is_new"), at.label("at"))
            .add_columns(*_COUNT["kind", "events", "watched"])
            .where(_COUNT.device.in_(devices), _COUNT.span.in_([MINUTE, QUARTER]))
            .where(_COUNT.start.between(since - ago, until - ago), _COUNT.model == rollout.model)
            .subquery()
        )
        *keys, kind, events, watched = rows.c
        entered = func.sum(case((kind == "entered", events)))
        crossed = func.sum(case((kind.in_(get_args(Direction)), events)))
        seconds = func.sum(watched) / func.count(kind.distinct())
        query = select(*keys, func.coalesce(entered, crossed), seconds).group_by(*keys)
        yield from work.db.connection().execute(query).all()


def _busiest(parts: dict[Key, Sides]) -> list[Key]:
    """Chooses one rule of each camera, as its others count the same people again."""

    def worth(key: Key) -> tuple[bool, float]:
        it = parts[key]
        events = sum(total(it[side].values()).events for side in ("old", "past"))
        return bool(it["new"] and events), events

    live = (key for key, it in parts.items() if it["old"] or it["new"])
    return list({key[:2]: key for key in sorted(live, key=worth)}.values())
