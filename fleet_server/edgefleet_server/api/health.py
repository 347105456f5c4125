"""Routes for monitoring: whether the server works, and the fleet in numbers."""

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    disable_created_metrics,
    generate_latest,
)

from edgefleet_server.api.common import Ctx
from edgefleet_server.monitoring.gauges import GAUGES, figures
from edgefleet_server.mqtt.gateway import Gateway
from edgefleet_server.store.disk import disk_problem

router = APIRouter(tags=["monitoring"])
disable_created_metrics()  # type: ignore[no-untyped-call]


@router.get("/healthz")
def health(ctx: Ctx) -> JSONResponse:
    """Answers 200 while the database answers, the broker is connected and the disk takes writes."""
    ctx.fleet.check_database()
    problem = disk_problem(ctx.fleet.folder, ctx.fleet.blobs.folder)
    parts = {"broker": ctx.gateway.connected.is_set(), "disk": problem is None}
    ok = all(parts.values())
    reply = {"ok": ok, **parts, **({"problem": problem} if problem else {})}
    return JSONResponse(reply, 200 if ok else 503)


@router.get("/livez")
async def liveness() -> JSONResponse:
    """Answers 200 while the process runs. A restart would fix neither database nor broker."""
    return JSONResponse({"ok": True})


@router.get("/metrics", response_class=Response)
def metrics(ctx: Ctx) -> Response:
    """Gives the fleet's figures in Prometheus's text format."""
    registry = CollectorRegistry()
    _describe(ctx.gateway, registry)
    gauges = {name: Gauge(name, *about, registry=registry) for name, about in GAUGES.items()}
    with ctx.fleet.read() as work:
        for name, labels, value in figures(work):
            gauges[name].labels(*labels).set(value)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


def _describe(gateway: Gateway, registry: CollectorRegistry) -> None:
    """Adds this process's own figures. The others are the same whichever replica is asked."""
    for name, about, value in (
        ("broker_connected", "Whether the broker is reached", gateway.connected.is_set()),
        ("messages_queued", "Devices' messages that wait their turn", gateway.queued),
    ):
        Gauge(f"edgefleet_{name}", about, registry=registry).set(value)
    channels = {channel.name.lower(): count for channel, count in gateway.taken.items()}
    for name, about, label, counts in (
        ("messages", "Devices' messages taken", "channel", channels),
        ("messages_dropped", "Devices' messages dropped", "reason", gateway.dropped),
    ):
        counter = Counter(f"edgefleet_{name}", about, [label], registry=registry)
        for value_of_label, count in counts.items():
            counter.labels(value_of_label).inc(count)
