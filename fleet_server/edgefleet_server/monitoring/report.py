"""For each artifact in use: how well, how fast and at what cost it has worked."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from sqlmodel import col, select

from edgefleet_ota.telemetry import percentile
from edgefleet_server.devices.labels import is_allowed
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring import rollups
from edgefleet_server.monitoring.calls import Calls, calls_of
from edgefleet_server.monitoring.stats import Stats, merged_by
from edgefleet_server.store.bulk import slices
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.registry import Artifact, Release
from edgefleet_server.store.tables.telemetry import Outage, Rollup, Usage

Key = tuple[str, str, str]  # Model, version, target.


@dataclass(frozen=True)
class Terms:
    """What only the operator knows."""

    per_kwh: float | None = None
    per_device_hour: Mapping[str, float] = field(default_factory=dict)  # By target, or "*".
    approved: Mapping[str, Sequence[str]] = field(default_factory=dict)


class ReportRow(Calls):
    """A figure that was not measured, or has no price, is null."""

    model: str
    version: str
    target: str
    devices: int
    accuracy_change: float | None  # In points against the source model, as the builder scored it.
    field_accuracy: float | None  # In points, from the labels that applications posted.
    labelled: int
    p50_ms: float | None  # From a request's arrival to its answer.
    p95_ms: float | None
    p99_ms: float | None
    per_second: float | None  # What one device answers while it is busy.
    utilisation: float | None  # The share of its devices' time that the model was busy.
    joules_per_1000: float | None
    cost_per_1000: float | None
    fallbacks: int
    recovery_seconds: float | None  # The mean, of those that have ended.
    approved_share: float | None


@dataclass
class _Share:
    """An artifact's part of its devices' time and energy."""

    seconds: float = 0
    joules: float = 0
    powered_requests: float = 0  # Those answered while a power sensor was read.


def report(work: Work, devices: Sequence[Device], seconds: float, terms: Terms) -> list[ReportRow]:
    chosen, since = {device.id for device in devices}, work.now - seconds
    shares: dict[Key, _Share] = defaultdict(_Share)
    totals = merged_by(_traffic(work, chosen, since, shares))
    holders: dict[Key, list[Device]] = defaultdict(list)
    for device in devices:
        for name, model in device.status.models.items() if device.status else ():
            if model.serving:
                holders[name, model.serving.version, model.serving.target].append(device)
    outages: dict[Key, list[Outage]] = defaultdict(list)
    for it in work.db.exec(
        select(Outage).where(col(Outage.ended).is_(None) | (col(Outage.ended) > since))
    ):
        outages[it.model, it.version, it.target] += [it] if it.device in chosen else []
    return [
        _row(work, key, totals.get(key, Stats()), holders[key], outages[key], shares[key], terms)
        for key in sorted({*totals, *holders})
    ]


def _traffic(
    work: Work, devices: Iterable[str], since: float, shares: dict[Key, _Share]
) -> Iterator[tuple[Key, Stats]]:
    """Each device's on each artifact. `shares` is filled in on the way."""
    for some in slices(devices, rollups.DEVICES_AT_ONCE):
        usage, parts = defaultdict(list), defaultdict(list)
        for row in rollups.of_devices(work, Usage, since, some):
            usage[row.device].append(row)
        for row in rollups.of_devices(work, Rollup, since, some):
            parts[row.device].append(((row.model, row.version, row.target), row.stats))
        for device, keyed in parts.items():
            _share_out(traffic := merged_by(keyed), usage[device], shares)
            yield from traffic.items()


def _share_out(traffic: dict[Key, Stats], usage: list[Usage], shares: dict[Key, _Share]) -> None:
    """A device's time and energy, idle included, go to its artifacts by their time in the model."""
    seconds, powered = sum(it.seconds for it in usage), sum(it.powered_seconds for it in usage)
    busy = sum(stats.busy_seconds for stats in traffic.values())
    for key, stats in traffic.items():
        part = stats.busy_seconds / busy if busy else 0
        shares[key].seconds += part * seconds
        if powered:
            shares[key].joules += part * sum(it.joules for it in usage)
            shares[key].powered_requests += stats.requests * powered / seconds


def _row(
    work: Work,
    key: Key,
    stats: Stats,
    holders: list[Device],
    outages: list[Outage],
    share: _Share,
    terms: Terms,
) -> ReportRow:
    artifact, release = work.db.get(Artifact, key), work.db.get(Release, key[:2])
    approved = terms.approved or (release.restriction if release else {})
    recoveries = [it.ended - it.began for it in outages if it.ended is not None]
    joules = _ratio(1000 * share.joules, share.powered_requests)
    return ReportRow(
        model=key[0],
        version=key[1],
        target=key[2],
        devices=len(holders),
        accuracy_change=round(artifact.scores.score - artifact.scores.reference, 4)
        if artifact
        else None,
        field_accuracy=_ratio(100 * stats.correct, stats.labelled),
        labelled=stats.labelled,
        **calls_of(stats),
        p50_ms=percentile(stats.latency, 0.5),
        p95_ms=percentile(stats.latency, 0.95),
        p99_ms=percentile(stats.latency, 0.99),
        per_second=_ratio(stats.requests - stats.errors, stats.busy_seconds),
        utilisation=_ratio(stats.busy_seconds, share.seconds),
        joules_per_1000=joules,
        cost_per_1000=_cost(terms, key[2], joules, _ratio(1000 * share.seconds, stats.requests)),
        fallbacks=len(outages),
        recovery_seconds=statistics.fmean(recoveries) if recoveries else None,
        approved_share=_ratio(sum(is_allowed(it, approved) for it in holders), len(holders))
        if approved
        else None,
    )


def _cost(terms: Terms, target: str, joules: float | None, seconds: float | None) -> float | None:
    """Null if a price was given for something that was not measured, as the sum would mislead."""
    hourly = terms.per_device_hour.get(target, terms.per_device_hour.get("*"))
    items = [(terms.per_kwh, joules, 3.6e6), (hourly, seconds, 3600)]
    priced = [
        price * amount / unit if amount else None
        for price, amount, unit in items
        if price is not None
    ]
    return sum(it or 0 for it in priced) if priced and None not in priced else None


def _ratio(top: float, bottom: float) -> float | None:
    return top / bottom if bottom else None
