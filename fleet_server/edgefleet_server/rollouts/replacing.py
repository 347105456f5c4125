"""Chooses the release that a new one is compared with on each device, and tells the device."""

import math
from collections import Counter
from collections.abc import Sequence

from sqlmodel import col, select

from edgefleet_ota.assignment import Comparing
from edgefleet_ota.comparison import FLOOR, Comparison
from edgefleet_ota.manifest import AGENT
from edgefleet_server.domain.plan import Plan
from edgefleet_server.domain.states import UNFINISHED, State, Step
from edgefleet_server.fleet import Work
from edgefleet_server.registry import comparisons
from edgefleet_server.rollouts.history import history_of
from edgefleet_server.rollouts.rule import way_back
from edgefleet_server.rollouts.situation import Situation
from edgefleet_server.store.tables.registry import Release

MAX_COMPARED = 8  # The commonest. Devices on any other compare it themselves.
MAX_SHADOWED = 50


def predecessor(situation: Situation) -> str | None:
    """Returns the version to compare with, which is mostly the one that the device serves.

    But a fix is not compared with the release that it fixes, and a device that missed an accepted
    change is not asked to accept it again.
    """
    old, published = situation.serving, situation.history.published
    if situation.is_taken_back(old):
        old = back.version if (back := way_back(situation)) else None
    missed = _missed_change(situation)
    if old and missed and published.get(old, math.inf) < published[missed]:
        return missed
    return old


def last_exported(work: Work, model: str, version: str) -> str | None:
    """Returns what a device that never reports was most likely given before this version."""
    query = select(Release.version).filter_by(name=model, withdrawn=None)
    published = history_of(work, model).published.get(version, math.inf)
    query = query.where(Release.exported_until > 0, Release.published < published)
    return work.db.exec(query.order_by(col(Release.published).desc())).first()


def commonest(work: Work, model: str, version: str, counts: Counter[str]) -> list[str]:
    """Returns the commonest of the counted versions that the server still holds."""
    history = history_of(work, model)
    held = history.published.keys() - history.collected - {version}
    return [it for it, _ in counts.most_common() if it in held][:MAX_COMPARED]


def compare_with(
    work: Work, model: str, version: str, counts: Counter[str]
) -> tuple[Comparison, ...]:
    replaced = [] if model == AGENT else commonest(work, model, version, counts)
    return tuple(comparisons.compare(work, model, old, version) for old in replaced)


def comparing(
    situation: Situation, plan: Plan, found: Sequence[Comparison], *, goes_first: bool
) -> Comparing | None:
    """Says how a device must compare the release. Only one that goes first uses live inputs."""
    if plan.accept_changes or situation.history.model == AGENT:
        return None
    mended = tuple(it.old for it in found if it.mends_labels)
    vouched = tuple(it.old for it in found if it.settled_by_labels)
    serving = situation.serving
    exempt = (serving,) if serving and predecessor(situation) != serving else ()
    floor, samples = (FLOOR, min(plan.min_samples, MAX_SHADOWED)) if goes_first else (None, 0)
    return Comparing(exempt, vouched, floor, samples, mended, plan.accept_size)


def _missed_change(situation: Situation) -> str | None:
    """Returns an accepted change that the device missed, unless a release has arrived since."""
    for rollout in situation.history.rollouts.values():
        member = situation.members.get(rollout.id)
        if member is None or situation.is_undone(rollout):
            continue
        if member.arrived:
            return None
        accepted = rollout.plan.accept_changes and rollout.state != State.ABORTED
        if accepted and member.state in (*UNFINISHED, Step.SUPERSEDED):
            return rollout.version
    return None
