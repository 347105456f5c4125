"""For monitoring: whether the server works, and the fleet in numbers."""

from collections import Counter

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest
from sqlmodel import col, func, select

from fleet_server.api.common import Ctx
from fleet_server.devices import inventory
from fleet_server.store.tables import Alert, Rollout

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

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"edgefleet_{name}", meaning, labels, registry=registry)

    gauge("broker_connected", "Whether the server reaches its broker").set(ctx.broker_connected())
    devices = gauge("devices", "Enrolled devices", "connection")
    serving = gauge("serving", "Devices serving a release", "model", "version", "target")
    rollouts = gauge("rollouts", "Rollouts", "state")
    with ctx.fleet.read() as work:
        active = inventory.active_devices(work)
        online = Counter(inventory.is_online(device, work.now) for device in active)
        devices.labels("online").set(online[True])
        devices.labels("offline").set(online[False])
        for status in filter(None, (device.status for device in active)):
            for name, model in status.models.items():
                if model.serving:
                    serving.labels(name, model.serving.version, model.serving.target).inc()
        for state, count in work.db.exec(
            select(Rollout.state, func.count()).group_by(Rollout.state)
        ):
            rollouts.labels(state).set(count)
        unread = select(func.count()).where(col(Alert.acknowledged).is_(None))
        gauge("alerts_open", "Alerts that nobody has acknowledged").set(work.db.exec(unread).one())
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
