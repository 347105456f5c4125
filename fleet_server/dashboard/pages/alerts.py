"""The list of alerts."""

from typing import Literal, NamedTuple

from fastapi import APIRouter, Response
from sqlmodel import col, select

from fleet_server.api.common import Body, Ctx
from fleet_server.dashboard import paging
from fleet_server.dashboard.figures import counted
from fleet_server.dashboard.forms import Done
from fleet_server.dashboard.rendering import render
from fleet_server.monitoring import alerts
from fleet_server.store.columns import LAST_ID
from fleet_server.store.tables.alerts import Alert
from fleet_server.store.tables.devices import Device

router = APIRouter()


class Kind(NamedTuple):
    title: str
    tone: str


KINDS = {
    "halted": Kind("A gate stopped a rollout", "bad"),
    "cannot_roll_back": Kind("Nothing to roll back to", "bad"),
    "rolled_back": Kind("Rolled back by itself", "bad"),
    "cloned": Kind("Identity copied", "bad"),
    "key_needed": Kind("A key must sign", "bad"),
    "stalled": Kind("A rollout has waited for a day", "warn"),
    "fallback": Kind("Running on a fallback", "warn"),
    "drift": Kind("Inputs have drifted", "warn"),
    "offline": Kind("Offline", "warn"),
    "hot": Kind("Too hot", "warn"),
    "low_disk": Kind("Low on disk", "warn"),
    "noisy": Kind("Flooding the broker", "warn"),
    "camera_lost": Kind("Camera lost", "warn"),
    "approval": Kind("Awaiting approval", "warn"),
}


class Sweep(Body):
    code: str = ""
    through: int  # The newest that the operator saw.


def kind_of(code: str) -> Kind:
    return KINDS.get(code, Kind(code, "warn"))


@router.get("/alerts")
def list_alerts(
    ctx: Ctx, show: Literal["", "all"] = "", code: str = "", page: paging.PageNumber = 1
) -> Response:
    with ctx.fleet.read() as work:
        query = alerts.listed(everything=bool(show))
        listing = paging.of_query(work, query.where(Alert.code == code) if code else query, page)
        named = col(Device.id).in_([it.device for it in listing.items])
        names = dict(work.db.exec(select(Device.id, Device.name).where(named)).all())
        kinds = [(code, kind.title) for code, kind in KINDS.items()]
        return render(
            ctx.request, "alerts", work, listing=listing, names=names, kinds=kinds, kind_of=kind_of
        )


@router.post("/alerts")
def acknowledge_alerts(ctx: Ctx, body: Sweep) -> Done:
    with ctx.write(body) as work:
        query = alerts.listed(everything=False).where(Alert.id <= min(abs(body.through), LAST_ID))
        found = work.db.exec(query.where(Alert.code == body.code) if body.code else query).all()
        for alert in found:
            alert.acknowledged = work.now
    return Done(message=f"Acknowledged {counted(len(found), 'alert')}.")
