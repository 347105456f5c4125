"""Reads the facts that the rule needs, once in a transaction."""

from dataclasses import replace
from functools import partial

from sqlmodel import col, select

from edgefleet_ota.formats import REMOTE
from edgefleet_ota.messages import MAX_MODELS
from edgefleet_server.devices.assignments import has_room
from edgefleet_server.devices.inventory import is_online
from edgefleet_server.devices.labels import facts_of, group_selectors, is_allowed
from edgefleet_server.devices.placement import Placement, Placer
from edgefleet_server.fleet import Work, once
from edgefleet_server.registry import restrictions
from edgefleet_server.rollouts.situation import History, Situation
from edgefleet_server.store.tables.devices import Device, LocalHistory
from edgefleet_server.store.tables.registry import Permit, Release
from edgefleet_server.store.tables.remote import Removal
from edgefleet_server.store.tables.rollouts import Member, Rollout


def history_of(work: Work, model: str) -> History:
    if (key := (History, model)) not in work.remembered:
        releases = work.db.exec(select(Release).filter_by(name=model)).all()
        rollouts = select(Rollout).filter_by(model=model).order_by(col(Rollout.id).desc())
        work.remembered[key] = History(
            model,
            rollouts={it.id: it for it in work.db.exec(rollouts)},
            published={it.version: it.published for it in releases},
            withdrawn=frozenset(it.version for it in releases if it.withdrawn),
            collected=frozenset(it.version for it in releases if it.collected),
            groups=group_selectors(work),
            removals=work.db.exec(select(Removal).filter_by(model=model)).all(),
        )
    found: History = work.remembered[key]
    return found


def next_tick(work: Work, model: str) -> int:
    work.remembered.pop((History, model), None)
    return history_of(work, model).tick + 1


def situation_of(work: Work, device: Device, model: str, turn: int | None = None) -> Situation:
    history = history_of(work, model)
    if history.removals:
        # An agent that cannot remove what it has must still hear of rollbacks and withdrawals.
        is_stuck = REMOTE not in device.hello.features and device.serving(model)
        history = replace(history, removals=()) if is_stuck else history
        history = history.since_removal(device.id, facts_of(device))
    local_history = device.courses.get(model, LocalHistory())
    if local_history.removed_after:
        history = history.after(local_history.removed_after)
    members = work.rows.of(Member, device.id)
    return Situation(
        history,
        device,
        local_history,
        {it.rollout: it for it in members if it.rollout in history.rollouts},
        is_online(device, work.now),
        is_allowed(device, restrictions.of(work, model)),
        partial(_why_unfit, work, device, model),
        partial(_was_given, work, device, model),
        turn,
    )


def place(
    work: Work, device: Device, model: str, version: str, rollout: Rollout | None
) -> Placement:
    """Chooses a device's artifacts within a rollout's limits. The rule has allowed for any pin."""
    limits = rollout.plan.limits if rollout else None
    if (key := (Placer, model, version, limits)) not in work.remembered:
        work.remembered[key] = Placer(work, model, version, limits)
    placer: Placer = work.remembered[key]
    return placer.place(device, despite_pin=True)


def _why_unfit(
    work: Work, device: Device, model: str, version: str, rollout: Rollout | None
) -> str | None:
    if version in history_of(work, model).collected:
        return "The files of the release were collected."
    if not (placement := place(work, device, model, version, rollout)).choices:
        return placement.why_not
    if not has_room(work, device, model):
        return f"It already has {MAX_MODELS} models, which is the limit."
    if rollout and rollout.plan.shadow and "shadow" not in device.hello.features:
        return "Its agent is too old to shadow a release."
    return None


def _was_given(work: Work, device: Device, model: str, version: str) -> bool:
    query = select(Permit.manifest).filter_by(device=device.id, model=model, version=version)
    return work.db.exec(query).first() is not None


@once
def rolled_out_models(work: Work) -> list[str]:
    return list(work.db.exec(select(Rollout.model).distinct().order_by(Rollout.model)))
