"""Devices as the API shows them."""

from collections import Counter
from typing import Any

import msgspec
from pydantic import BaseModel
from sqlmodel import col, select
from sqlmodel.sql.expression import SelectOfScalar

from fleet_server.devices.inventory import is_online
from fleet_server.fleet import Work
from fleet_server.store.tables import Device, DeviceEvent, Measurement, Report
from ota.messages import MAX_MODELS, ModelStatus
from ota.telemetry import Benchmark, Feedback, Vitals, percentile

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
    labels: dict[str, str]
    models: dict[str, ModelView]  # Those that serve.
    installing: dict[str, ModelView]  # Those of which no release serves yet.
    last_seen: float | None
    refusal: str | None


class TrafficView(BaseModel):
    model: str
    version: str
    requests: int
    errors: int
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


class DeviceDetail(DeviceView):
    agent_version: str
    capabilities: dict[str, Any]
    certificate_expires: float
    bytes_per_second: int | None
    vitals: dict[str, Any] | None  # The latest.
    benchmarks: list[dict[str, Any]]  # Newest first.
    traffic: list[TrafficView]  # Over the last day.
    events: list[EventView]  # Newest first.


def summary(device: Device, now: float) -> DeviceView:
    models = device.status.models if device.status else {}
    refusal = device.status.refusal if device.status else None
    return DeviceView(
        id=device.id,
        name=device.name,
        online=is_online(device, now),
        revoked=device.revoked is not None,
        labels=device.labels,
        models={name: _model(it) for name, it in models.items() if it.serving},
        installing={name: _model(it) for name, it in models.items() if not it.serving},
        last_seen=device.last_seen,
        refusal=refusal.message if refusal else None,
    )


def detail(work: Work, device: Device) -> DeviceDetail:
    query = select(DeviceEvent).where(DeviceEvent.device == device.id)
    events = work.db.exec(query.order_by(col(DeviceEvent.id).desc()).limit(RECENT_EVENTS))
    return DeviceDetail(
        **dict(summary(device, work.now)),
        agent_version=device.hello.agent_version,
        capabilities=msgspec.to_builtins(device.hello.capabilities),
        certificate_expires=device.certificate_expires,
        bytes_per_second=device.bytes_per_second,
        vitals=next(iter(_latest(work, device, Vitals, 1)), None),
        benchmarks=_latest(work, device, Benchmark, MAX_MODELS),
        traffic=_traffic(work, device),
        events=[EventView(**event.model_dump()) for event in events],
    )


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


def _measurements(device: Device, kind: type) -> SelectOfScalar[Measurement]:
    query = select(Measurement).where(
        Measurement.device == device.id, Measurement.kind == kind.__name__
    )
    return query.order_by(col(Measurement.at).desc())


def _latest(work: Work, device: Device, kind: type, count: int) -> list[dict[str, Any]]:
    rows = work.db.exec(_measurements(device, kind).limit(count))
    return [{"at": row.at, **msgspec.structs.asdict(row.body)} for row in rows]


def _traffic(work: Work, device: Device) -> list[TrafficView]:
    query = select(Report).where(Report.device == device.id, Report.at > work.now - RECENT_SECONDS)
    groups: dict[tuple[str, str], list[Report]] = {}
    for report in work.db.exec(query.order_by(col(Report.at))):
        groups.setdefault((report.model, report.version), []).append(report)
    recent = _measurements(device, Feedback).where(Measurement.at > work.now - RECENT_SECONDS)
    posted = [row.body for row in work.db.exec(recent) if isinstance(row.body, Feedback)]
    views = []
    for (model, version), reports in groups.items():
        feedback = [it for it in posted if (it.model, it.version) == (model, version)]
        latency: Counter[int] = Counter()
        for report in reports:
            latency.update(report.latency)
        view = TrafficView(
            model=model,
            version=version,
            requests=sum(report.requests for report in reports),
            errors=sum(report.errors for report in reports),
            p50_ms=percentile(latency, 0.5),
            p95_ms=percentile(latency, 0.95),
            labelled=sum(it.labelled for it in feedback),
            correct=sum(it.correct for it in feedback),
            memory_bytes=max(report.memory_bytes for report in reports),
        )
        views.append(view)
    return views
