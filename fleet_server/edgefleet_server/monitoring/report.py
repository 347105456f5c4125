"""Reports how well, how fast and at what cost each artifact in use has worked."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from sqlmodel import col, select

from edgefleet_ota.telemetry import percentile
from edgefleet_server.devices.labels import is_allowed
from edgefleet_server.domain.stats import Stats, merged_by
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring import rollups
from edgefleet_server.monitoring.calls import Calls, calls_of
from edgefleet_server.store.bulk import slices
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.registry import Artifact, Release
from edgefleet_server.store.tables.telemetry import Outage

Key = tuple[str, str, str]  # Model, version, target.


@dataclass(frozen=True)
class ReportOptions:
    """The prices and the approved places, which only the operator knows."""

    per_kwh: float | None = None
    per_device_hour: Mapping[str, float] = field(default_factory=dict)  # By target, or "*".
    approved: Mapping[str, Sequence[str]] = field(default_factory=dict)


class ReportRow(Calls):
    """One artifact's figures. One that was not measured, or has no price, is null."""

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
    prompt_tokens: int | None  # This and the next seven are a generator's.
    cached_tokens: int | None  # Of those, which were not computed again.
    tokens: int | None  # That it wrote.
    first_token_ms: float | None  # The median.
    tokens_per_second: float | None  # For one caller.
    cut_off_share: float | None
    joules_per_1000_tokens: float | None  # That it wrote, with the work on their prompts.
    cost_per_1000_tokens: float | None
    fallbacks: int
    recovery_seconds: float | None  # The mean, of those that have ended.
    approved_share: float | None


@dataclass
class _Share:
    """An artifact's part of its devices' time and energy."""

    seconds: float = 0
    joules: float = 0
    powered_requests: float = 0  # Those answered while a power sensor was read.


@dataclass
class _Holders:
    """How many devices serve an artifact, and how many of those are in an approved place."""

    devices: int = 0
    approved: int = 0


def report(
    work: Work, devices: Sequence[str], seconds: float, options: ReportOptions
) -> list[ReportRow]:
    """Returns a row for each artifact in use on some devices, which are given by id."""
    chosen, since = set(devices), work.now - seconds
    shares: dict[Key, _Share] = defaultdict(_Share)
    totals = merged_by(_traffic(work, sorted(chosen), since, shares))
    holders = _holders(work, devices, options)
    outages: dict[Key, list[Outage]] = defaultdict(list)
    for it in work.db.exec(
        select(Outage).where(col(Outage.ended).is_(None) | (col(Outage.ended) > since))
    ):
        outages[it.model, it.version, it.target] += [it] if it.device in chosen else []
    return [
        _row(work, key, totals.get(key, Stats()), holders[key], outages[key], shares[key], options)
        for key in sorted(
            {*totals, *holders, *(key for key, it in outages.items() if it and key[1])}
        )
    ]


def _holders(work: Work, devices: Sequence[str], options: ReportOptions) -> dict[Key, _Holders]:
    holders: dict[Key, _Holders] = defaultdict(_Holders)
    query = select(col(Device.status), col(Device.labels), col(Device.granted))
    for some in slices(devices):
        rows: Any = work.db.exec(query.where(col(Device.id).in_(some)))
        for device in rows:
            for name, model in device.status.models.items() if device.status else ():
                if model.serving:
                    key = name, model.serving.version, model.serving.target
                    holders[key].devices += 1
                    holders[key].approved += is_allowed(device, _approved(work, key, options))
    return holders


def _approved(work: Work, key: Key, options: ReportOptions) -> Mapping[str, Sequence[str]]:
    release = work.look_up(Release, key[:2])
    return options.approved or (release.restriction if release else {})


def _traffic(
    work: Work, devices: Iterable[str], since: float, shares: dict[Key, _Share]
) -> Iterator[tuple[Key, Stats]]:
    """Yields each device's traffic on each artifact, and fills in `shares` on the way."""
    for some in slices(devices):
        usage = rollups.usage_of(work, since, some)
        for device, rows in groupby(rollups.of_devices(work, since, some), lambda it: it.device):
            traffic = merged_by(((it.model, it.version, it.target), it.stats) for it in rows)
            if device in usage:
                _share_out(traffic, usage[device], shares)
            yield from traffic.items()


def _share_out(traffic: dict[Key, Stats], usage: Any, shares: dict[Key, _Share]) -> None:
    """Divides a device's time and energy, idle included, among its artifacts by their use."""
    seconds, powered = usage.seconds, usage.powered_seconds
    busy = sum(stats.busy_seconds for stats in traffic.values())
    for key, stats in traffic.items():
        part = stats.busy_seconds / busy if busy else 0
        shares[key].seconds += part * seconds
        if powered:
            shares[key].joules += part * usage.joules
            shares[key].powered_requests += stats.requests * powered / seconds


def _row(
    work: Work,
    key: Key,
    stats: Stats,
    holders: _Holders,
    outages: list[Outage],
    share: _Share,
    options: ReportOptions,
) -> ReportRow:
    artifact = work.db.get(Artifact, key)
    recoveries = [it.ended - it.began for it in outages if it.ended is not None]
    joules = _ratio(1000 * share.joules, share.powered_requests)
    cost = _cost(options, key[2], joules, _ratio(1000 * share.seconds, stats.requests))
    each = _ratio(stats.tokens, stats.requests)
    return ReportRow(
        model=key[0],
        version=key[1],
        target=key[2],
        devices=holders.devices,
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
        cost_per_1000=cost,
        prompt_tokens=stats.prompt_tokens if stats.endings else None,
        cached_tokens=stats.cached_tokens if stats.endings else None,
        tokens=stats.tokens if stats.endings else None,
        first_token_ms=percentile(stats.first_token, 0.5),
        tokens_per_second=stats.tokens_per_second,
        cut_off_share=_ratio(stats.cut_off, stats.ended),
        joules_per_1000_tokens=None if joules is None else _ratio(joules, each or 0),
        cost_per_1000_tokens=None if cost is None else _ratio(cost, each or 0),
        fallbacks=len(outages),
        recovery_seconds=statistics.fmean(recoveries) if recoveries else None,
        approved_share=_ratio(holders.approved, holders.devices)
        if _approved(work, key, options)
        else None,
    )


def _cost(
    options: ReportOptions, target: str, joules: float | None, seconds: float | None
) -> float | None:
    """Adds up the costs. It is None if something with a price was not measured."""
    hourly = options.per_device_hour.get(target, options.per_device_hour.get("*"))
    items = [(options.per_kwh, joules, 3.6e6), (hourly, seconds, 3600)]
    priced = [
        price * amount / unit if amount else None
        for price, amount, unit in items
        if price is not None
    ]
    return sum(it or 0 for it in priced) if priced and None not in priced else None


def _ratio(top: float, bottom: float) -> float | None:
    return top / bottom if bottom else None
