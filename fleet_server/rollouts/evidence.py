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
from sqlalchemy import Text, func, select, type_coerce, update
from sqlmodel import col

from fleet_server.fleet import Work
from fleet_server.monitoring.rollups import HOUR, MINUTE, Traffic
from fleet_server.monitoring.stats import Stats, merged
from fleet_server.registry.comparisons import labels_of
from fleet_server.rollouts.gates.cohort import Known, Observed
from fleet_server.rollouts.states import OPEN
from fleet_server.store.bulk import slices, table_of
from fleet_server.store.tables.devices import Device
from fleet_server.store.tables.rollouts import Member, Rollout
from fleet_server.store.tables.telemetry import Rollup

PAST_SECONDS = 86_400
SILENT_SECONDS = 300
SAMPLED = 100

_MEMBER, _DEVICE = table_of(Member).c, table_of(Device).c


def add(work: Work, reports: list[Traffic]) -> None:
    """Before they are rolled up, or they would count as a device's past too."""
    by_model: dict[str, dict[str, list[Traffic]]] = defaultdict(lambda: defaultdict(list))
    for report in reports:
        by_model[report.about.model][report.device].append(report)
    query = select(Rollout).where(col(Rollout.state).in_(OPEN))
    for rollout in work.db.scalars(query).all() if reports else ():
        if rollout.model in by_model:
            _add_to(work, rollout, by_model[rollout.model])


def observe(work: Work, rollout: Rollout) -> list[Observed]:
    query = (
        select(_DEVICE.name, _DEVICE.online_until, _DEVICE.last_seen, _MEMBER.compared)
        .add_columns(*_MEMBER["target", "wave", "state", "reason", "excused", "before"])
        .add_columns(*(type_coerce(it, Text) for it in _MEMBER["past", "old", "new"]))
        .join_from(Member, Device)
        .where(_MEMBER.rollout == rollout.id, _MEMBER.target != "", _DEVICE.revoked.is_(None))
    )
    work.db.flush()
    rows = work.db.connection().execute(query.order_by(_DEVICE.name))
    read = cache(msgspec.json.Decoder(Stats).decode)  # In a large fleet, most are alike.
    return [_observed(work, rollout, row, read) for row in rows]


def known_of(work: Work, rollout: Rollout) -> Known:
    return Known(labels_of(work, rollout.model, rollout.version), rollout.comparisons)


def _observed(work: Work, rollout: Rollout, row: Any, read: Callable[[str], Stats]) -> Observed:
    name, online_until, last_seen, compared, target, wave, step, reason, excused, before, *stats = (
        row
    )
    past, old, new = map(read, stats)
    online, last_seen = work.now < online_until, last_seen or 0
    spoke = last_seen >= rollout.wave_began
    # After a restart the server has heard from nobody, which is not the devices' silence.
    away = work.now - max(last_seen, work.listening_since)
    return Observed(
        name=name,
        target=target,
        wave=wave,
        step=step,
        online=online,
        reason=reason,
        silent=spoke and not online and away > SILENT_SECONDS,
        spoke=spoke,
        excused=excused,
        compared=compared,
        replaces=before.version if before and before.version != rollout.version else None,
        past=past,
        old=old,
        new=new,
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
    """With its classes numbered as the rollout's release numbers the same names."""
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
