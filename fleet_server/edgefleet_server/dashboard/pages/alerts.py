"""The list of alerts, and the button that tests a webhook."""

from typing import Literal, NamedTuple

from fastapi import APIRouter, Response

from edgefleet_server.alerting import alerts
from edgefleet_server.api import webhooks
from edgefleet_server.api.common import ADMIN, Body, Ctx, RowId
from edgefleet_server.dashboard import paging
from edgefleet_server.dashboard.formatting import counted
from edgefleet_server.dashboard.forms import Done
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.devices import inventory
from edgefleet_server.errors import ConflictError
from edgefleet_server.queries import alert_search

router = APIRouter()


class Kind(NamedTuple):
    title: str
    tone: str


KINDS = {
    "held": Kind("A rollout leaves out a site, where it is worse", "warn"),
    "halted": Kind("A gate stopped a rollout", "bad"),
    "cannot_roll_back": Kind("Nothing to roll back to", "bad"),
    "rolled_back": Kind("Rolled back by itself", "bad"),
    "stranded": Kind("Still serves a release that was taken back", "bad"),
    "cloned": Kind("Identity copied", "bad"),
    "key_needed": Kind("A key must sign", "bad"),
    "server_disk": Kind("The server is low on disk", "bad"),
    "clock": Kind("The server's clock has jumped", "warn"),
    "restricted": Kind("A restriction now covers every version", "warn"),
    "overloaded": Kind("Overloaded", "warn"),
    "stalled": Kind("A rollout has waited for a day", "warn"),
    "fallback": Kind("Running on a fallback", "warn"),
    "drift": Kind("Inputs have drifted", "warn"),
    "offline": Kind("Offline", "warn"),
    "hot": Kind("Too hot", "warn"),
    "low_disk": Kind("Low on disk", "warn"),
    "noisy": Kind("Flooding the broker", "warn"),
    "camera_lost": Kind("Camera lost", "warn"),
    "camera_without_model": Kind("Camera without a model", "warn"),
    "settings_halted": Kind("A change of settings was rolled back", "bad"),
    "settings_refused": Kind("Settings not in force", "warn"),
    "samples_refused": Kind("No room for samples", "warn"),
    "samples_expiring": Kind("Labelled samples will be erased", "warn"),
    "approval": Kind("Awaiting approval", "warn"),
}


class Acknowledgement(Body):
    code: str = ""
    through: int  # The newest that the operator saw.


def kind_of(code: str) -> Kind:
    return KINDS.get(code, Kind(code, "warn"))


@router.get("/alerts")
def list_alerts(
    ctx: Ctx, show: Literal["", "all"] = "", code: str = "", page: paging.PageNumber = 1
) -> Response:
    with ctx.fleet.read() as work:
        found = alert_search.matching(work, everything=bool(show), code=code)
        listing = paging.of_results(found, page)
        names = inventory.names_of(work, [it.device for it in listing.items])
        kinds = [(code, kind.title) for code, kind in KINDS.items()]
        return render(
            ctx.request, "alerts", work, listing=listing, names=names, kinds=kinds, kind_of=kind_of
        )


@router.post("/alerts")
def acknowledge_alerts(ctx: Ctx, body: Acknowledgement) -> Done:
    if count := alerts.acknowledge_all(ctx.fleet, body.code, body.through):
        with ctx.write(body):  # For the audit log.
            pass
    return Done(message=f"Acknowledged {counted(count, 'alert')}.")


@router.post("/webhooks/{webhook_id}/test", dependencies=ADMIN)
def test_webhook(ctx: Ctx, webhook_id: RowId) -> Done:
    tried = webhooks.test_webhook(ctx, webhook_id)
    if tried.problem:
        raise ConflictError(f"The test of {tried.name} failed. {tried.problem}")
    return Done(message=f"{tried.name} took the test.")
