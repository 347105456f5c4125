"""Devices as the API shows them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec
from pydantic import BaseModel
from sqlmodel import col, select

from edgefleet_ota.messages import ModelStatus
from edgefleet_ota.telemetry import percentile
from edgefleet_server.devices import connections, inventory
from edgefleet_server.devices.connections import ConnectionView
from edgefleet_server.devices.inventory import is_online
from edgefleet_server.domain.stats import merged_by
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring import rollups
from edgefleet_server.monitoring.calls import Calls, calls_of
from edgefleet_server.queries import timing_views
from edgefleet_server.store.results import Results
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.telemetry import DeviceEvent, Rollup

RECENT_SECONDS = 86_400
RECENT_EVENTS = 50


class ModelView(BaseModel):
    version: str | None
    target: str | None
    phase: str
    runtime: str | None
    processor: str | None
    stand_in: bool
    wanted: str | None
    previous: str | None
    fallback: str | None
    problem: str | None


class DeviceView(BaseModel):
    id: str
    name: str
    online: bool
    revoked: bool
    retiring: bool  # It is to wipe itself, and will then be revoked.
    wiped: bool
    approved: bool
    pins: list[str]
    labels: dict[str, str]
    models: dict[str, ModelView]  # Those that serve.
    installing: dict[str, ModelView]  # Those of which no release serves yet.
    last_seen: float | None
    refusal: str | None


class TrafficView(Calls):
    model: str
    version: str
    p50_ms: float | None
    p95_ms: float | None
    labelled: int  # By applications, which posted the true label.
    correct: int
    memory_bytes: int


class EventView(BaseModel):
    at: float
    code: str
    message: str
    model: str | None
    version: str | None


class CheckView(BaseModel):
    name: str
    ok: bool
    detail: str


class ProtectionView(BaseModel):
    state: str  # "sealed" or "unprotected".
    ok: bool  # Nothing needs mending.
    detail: str


class DeviceDetail(DeviceView):
    agent_version: str
    capabilities: dict[str, Any]
    checks: list[CheckView]  # The doctor's latest, of runtimes, accelerators and cameras.
    protection: ProtectionView  # Of its disk, against theft.
    certificate_expires: float
    bytes_per_second: int | None
    vitals: dict[str, Any] | None  # The latest.
    benchmarks: list[dict[str, Any]]  # Newest first.
    benchmarks_done: int
    timings: dict[str, timing_views.HardwareTimingView]  # On its kind of hardware, by release.
    traffic: list[TrafficView]  # Over the last day.
    events: list[EventView]  # Newest first.
    failed_versions: dict[str, str]  # By model, for each whose `problem` is a failure.
    absence: ConnectionView | None  # Since when it has been offline, and why.
    connections: list[ConnectionView]  # Newest first.


class HardwareView(BaseModel):
    capabilities: dict[str, Any]
    devices: int


def summary(device: Device, now: float) -> DeviceView:
    models = device.status.models if device.status else {}
    refusal = device.status.refusal if device.status else None
    return DeviceView(
        id=device.id,
        name=device.name,
        online=is_online(device, now),
        revoked=device.revoked is not None,
        retiring=device.retiring and device.revoked is None,
        wiped=bool(device.status and device.status.retired),
        approved=device.approved,
        pins=list(device.pins),
        labels=device.labels,
        models={name: _model(it) for name, it in models.items() if it.serving},
        installing={name: _model(it) for name, it in models.items() if not it.serving},
        last_seen=device.last_seen,
        refusal=refusal.message if refusal else None,
    )


def protection(device: Device) -> ProtectionView:
    if found := device.hello.protection:
        return ProtectionView(**msgspec.structs.asdict(found))
    said = "Its disk is not protected: its agent seals nothing, even with a TPM."
    return ProtectionView(state="unprotected", ok=True, detail=said)


def detail(work: Work, device: Device) -> DeviceDetail:
    query = select(DeviceEvent).where(DeviceEvent.device == device.id)
    events = work.db.exec(query.order_by(col(DeviceEvent.id).desc()).limit(RECENT_EVENTS))
    log = connections.find_log(work, device)
    return DeviceDetail(
        **dict(summary(device, work.now)),
        agent_version=device.hello.agent_version,
        capabilities=msgspec.to_builtins(device.hello.capabilities),
        checks=[CheckView(**msgspec.structs.asdict(it)) for it in device.hello.checks],
        protection=protection(device),
        certificate_expires=device.certificate_expires,
        bytes_per_second=device.bytes_per_second,
        vitals=msgspec.structs.asdict(device.vitals) if device.vitals else None,
        benchmarks=list(map(msgspec.structs.asdict, device.benchmarks)),
        benchmarks_done=device.benchmarks_done,
        timings=timing_views.of_device(work, device),
        traffic=traffic(rollups.of_devices(work, work.now - RECENT_SECONDS, [device.id])),
        events=[EventView(**event.model_dump()) for event in events],
        failed_versions=failed_versions(work, device),
        absence=connections.absence(work, device, log),
        connections=connections.history(work, device, log),
    )


def hardware(work: Work, ids: Iterable[str]) -> list[HardwareView]:
    """Counts the devices of each kind of hardware, commonest first."""
    devices = inventory.load(work, ids, Device.hello)
    kinds = Counter(msgspec.json.encode(it.hello.capabilities) for it in devices)
    return [
        HardwareView(capabilities=msgspec.json.decode(it), devices=n)
        for it, n in kinds.most_common()
    ]


def events_of(work: Work, device: Device) -> Results[DeviceEvent]:
    """Finds the events that a device has reported, newest first."""
    query = select(DeviceEvent).where(DeviceEvent.device == device.id)
    return Results(work.db, query.order_by(col(DeviceEvent.at).desc(), col(DeviceEvent.id).desc()))


def failed_versions(work: Work, device: Device) -> dict[str, str]:
    """Finds the version that failed, for each model that reports a failure.

    A status keeps a failure after its order has gone. Only its event then has the version.
    """
    found = {}
    for model, status in device.status.models.items() if device.status else ():
        if status.failure:
            query = select(DeviceEvent.version).filter_by(device=device.id, model=model)
            query = query.where(
                col(DeviceEvent.message).contains(status.failure.message, autoescape=True)
            )
            latest = query.order_by(col(DeviceEvent.id).desc()).limit(1)
            if version := status.wanted or work.db.exec(latest).first():
                found[model] = version
    return found


def _model(status: ModelStatus) -> ModelView:
    serving, execution, problem = status.serving, status.execution, status.failure or status.delay
    return ModelView(
        version=serving.version if serving else None,
        target=serving.target if serving else None,
        phase=status.phase,
        runtime=execution.runtime if execution else None,
        processor=execution.processor if execution else None,
        stand_in=bool(execution and execution.stand_in),
        wanted=status.wanted,
        previous=status.previous,
        fallback=status.fallback,
        problem=problem.message if problem else None,
    )


def traffic(rows: Iterable[Rollup]) -> list[TrafficView]:
    groups = merged_by(((row.model, row.version), row.stats) for row in rows)
    return [
        TrafficView(
            model=model,
            version=version,
            **calls_of(stats),
            p50_ms=percentile(stats.latency, 0.5),
            p95_ms=percentile(stats.latency, 0.95),
            labelled=stats.labelled,
            correct=stats.correct,
            memory_bytes=stats.memory_bytes,
        )
        for (model, version), stats in groups.items()
    ]
