"""Keeps each member's traffic, before and after, as it arrives, and shows it to the judge.

Requests, errors and true labels are counted on every device. Latencies and predictions are kept
for the first hundred of each wave and target to report: more would settle nothing sooner.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import replace
from sqlalchemy import Text, case, func, select, type_coerce, update
from sqlmodel import col

from edgefleet_server.devices import timings
from edgefleet_server.domain.states import OPEN, Step
from edgefleet_server.domain.stats import Stats, merged
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring.rollups import HOUR, MINUTE, Traffic
from edgefleet_server.registry.comparisons import labels_of
from edgefleet_server.registry.releases import artifacts_of
from edgefleet_server.rollouts.gates.cohort import Observed, ReleaseFacts
from edgefleet_server.store.bulk import slices, table_of
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.rollouts import Member, Rollout
from edgefleet_server.store.tables.telemetry import Rollup

PAST_SECONDS = 86_400
SILENT_SECONDS = 300
SAMPLED = 100

_MEMBER, _DEVICE = table_of(Member).c, table_of(Device).c


def add(work: Work, reports: list[Traffic]) -> None:
    """Adds reports to the open rollouts. Call it before the rollup, or they count as past too."""
    by_model: dict[str, dict[str, list[Traffic]]] = defaultdict(lambda: defaultdict(list))
    for report in reports:
        by_model[report.about.model][report.device].append(report)
    query = select(Rollout).where(col(Rollout.state).in_(OPEN))
    for rollout in work.db.scalars(query).all() if reports else ():
        if rollout.model in by_model:
            _add_to(work, rollout, by_model[rollout.model])


def observe(work: Work, rollout: Rollout) -> list[Observed]:
    """Reads a rollout's members for the judge. Members that are alike are read as one row."""
    last_seen = func.coalesce(_DEVICE.last_seen, 0)
    online, spoke = _DEVICE.online_until > work.now, last_seen >= rollout.wave_began
    # After a restart the server has heard from nobody, which is not the devices' silence.
    quiet_since = work.now - SILENT_SECONDS
    silent = spoke & ~online & (last_seen < quiet_since) & (work.listening_since < quiet_since)
    facts = _MEMBER["target", "wave", "state", "reason", "excused", "before", "compared"]
    stats = [type_coerce(it, Text).label(it.name) for it in _MEMBER["past", "old", "new"]]
    alone = _MEMBER.state.in_([Step.FAILED, Step.SHADOWING]) | silent
    # Another rollout's rollback has left it stranded, which says nothing about this one.
    undone = (_MEMBER.state == Step.FAILED) & _MEMBER.arrived
    rows = (
        select(_DEVICE.name, *facts, *stats)
        .add_columns(online.label("online"), spoke.label("spoke"), silent.label("silent"))
        .add_columns(case((alone, _DEVICE.name), else_="").label("alone"))
        .join_from(Member, Device)
        .where(_MEMBER.rollout == rollout.id, _MEMBER.target != "", _DEVICE.revoked.is_(None))
        .where(~undone)
        .subquery()
    )
    name, *alike = rows.c
    query = select(func.min(name).label("first"), func.max(name).label("last"), *alike)
    query = query.add_columns(func.count().label("devices")).group_by(*alike).order_by("first")
    work.db.flush()
    read = cache(msgspec.json.Decoder(Stats).decode)
    seen = []
    for row in work.db.connection().execute(query):
        seen += [_observed(rollout, row, row.first, read)] * (row.devices - 1)
        seen.append(_observed(rollout, row, row.last, read))
    return seen


def release_facts(work: Work, rollout: Rollout) -> ReleaseFacts:
    ours = {it.target: it for it in artifacts_of(work, rollout.model, rollout.version)}
    growth = {
        (old.version, old.target): new.size / old.size
        for found in rollout.comparisons
        for old in artifacts_of(work, rollout.model, found.old)
        if (new := ours.get(old.target)) and new.precision == old.precision and old.size
    }
    return ReleaseFacts(
        labels_of(work, rollout.model, rollout.version),
        rollout.comparisons,
        growth,
        timings.timed_targets(work, rollout.model, rollout.version),
    )


def _observed(rollout: Rollout, row: Any, name: str, read: Callable[[str], Stats]) -> Observed:
    before = row.before
    return Observed(
        name=name,
        target=row.target,
        wave=row.wave,
        step=row.state,
        online=bool(row.online),
        reason=row.reason,
        silent=bool(row.silent),
        spoke=bool(row.spoke),
        excused=row.excused,
        compared=row.compared,
        replaces=before.version if before and before.version != rollout.version else None,
        was_on=before.target if before else None,
        past=read(row.past),
        old=read(row.old),
        new=read(row.new),
    )


def _add_to(work: Work, rollout: Rollout, reports: dict[str, list[Traffic]]) -> None:
    run, ours = work.db.connection().execute, _MEMBER.rollout == rollout.id
    query = select(*_MEMBER["device", "wave", "target", "before", "sampled", "old", "new"])
    changes: list[dict[str, Any]] = []
    sample: Counter[tuple[int, str]] | None = None
    for some in slices(reports):
        for member in run(query.where(ours, _MEMBER.device.in_(some))).all():
            told, sampled = reports[member.device], member.sampled
            key = {"rollout": rollout.id, "device": member.device}
            if not sampled and member.old == member.new == Stats():
                sample = _sample_sizes(work, rollout) if sample is None else sample
                sample[member.wave, member.target] += 1
                if sampled := sample[member.wave, member.target] <= SAMPLED:
                    version = (member.before or told[0].about).version
                    past = _past(work, member.device, rollout.model, version)
                    past = _renumbered(work, rollout, version, past)
                    run(update(Member).filter_by(**key).values(sampled=True, past=past))
            old, new = [member.old], [member.new]
            for it in told:
                stats = _for_gates(it.stats) if sampled else _counts(it.stats)
                side = new if it.about.version == rollout.version else old
                side.append(_renumbered(work, rollout, it.about.version, stats))
            changes.append({**key, "old": merged(old), "new": merged(new)})
    work.db.execute(update(Member), changes)


def _sample_sizes(work: Work, rollout: Rollout) -> Counter[tuple[int, str]]:
    query = select(_MEMBER.wave, _MEMBER.target, func.count())
    query = query.filter_by(rollout=rollout.id, sampled=True).group_by("wave", "target")
    return Counter({it[:2]: it[2] for it in work.db.connection().execute(query)})


def _past(work: Work, device: str, model: str, version: str) -> Stats:
    query = select(col(Rollup.stats)).where(
        col(Rollup.span).in_((MINUTE, HOUR)),  # With this, the primary key finds them.
        col(Rollup.start) > int(work.now) - PAST_SECONDS - HOUR,
    )
    rows = work.db.scalars(query.filter_by(device=device, model=model, version=version))
    return merged(map(_for_gates, rows))


def _renumbered(work: Work, rollout: Rollout, version: str, stats: Stats) -> Stats:
    """Numbers the classes in `stats` as the rollout's release numbers the same names."""
    if not stats.classes or version == rollout.version:
        return stats
    theirs, ours = (labels_of(work, rollout.model, it) for it in (version, rollout.version))
    if not theirs or ours[: len(theirs)] == theirs:
        return stats
    places, classes = {name: at for at, name in enumerate(ours)}, Counter[int]()
    for index, count in stats.classes.items():
        name = theirs[index] if index < len(theirs) else ""
        classes[index if ours[index : index + 1] == (name,) else places.get(name, index)] += count
    return replace(stats, classes=dict(classes))


def _for_gates(stats: Stats) -> Stats:
    return replace(stats, latency={}, looks={})


def _counts(stats: Stats) -> Stats:
    return Stats(
        periods=stats.periods,
        requests=stats.requests,
        errors=stats.errors,
        memory_bytes=stats.memory_bytes,
        labelled=stats.labelled,
        correct=stats.correct,
    )
