"""For monitoring: whether the server works, and the fleet in numbers."""

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest
from sqlmodel import select

from fleet_server.api.common import Ctx
from fleet_server.monitoring.figures import GAUGES, figures

router = APIRouter(tags=["monitoring"])


@router.get("/healthz")
def health(ctx: Ctx) -> JSONResponse:
    """200 while the database answers and the broker is connected; otherwise 503."""
    with ctx.fleet.read() as work:
        work.db.exec(select(1))
    connected = ctx.broker_connected()
    return JSONResponse({"ok": connected, "broker": connected}, 200 if connected else 503)


@router.get("/metrics", response_class=Response)
def metrics(ctx: Ctx) -> Response:
    """Prometheus's text format."""
    registry = CollectorRegistry()

    connected = Gauge(
        "edgefleet_broker_connected", "Whether the broker is reached", registry=registry
    )
    connected.set(ctx.broker_connected())
    gauges = {name: Gauge(name, *about, registry=registry) for name, about in GAUGES.items()}
    with ctx.fleet.read() as work:
        for name, labels, value in figures(work):
            gauges[name].labels(*labels).set(value)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
