"""The operator's API."""

from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI
from fastapi.security import HTTPBearer
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from fleet_server.api import (
    devices,
    governance,
    health,
    joining,
    monitoring,
    releases,
    rollouts,
    trust,
)
from fleet_server.api.common import Context, Refusal, explain_errors, refusal
from fleet_server.governance import access
from fleet_server.governance.throttle import Throttle
from ota.field_report import MAX_REPORT_BYTES
from ota.listen import is_loopback

PREFIX = "/api/v1"
MAX_BODY_BYTES = MAX_REPORT_BYTES  # The largest that is not an upload.
MAX_LOGIN_BYTES = 2**14


class _Guard:
    """Checks the token before a byte of the body is read. A route is closed unless named here."""

    def __init__(self, app: ASGIApp, context: Context) -> None:
        self._app, self._fleet = app, context.fleet
        self._limited = RequestBodyLimitMiddleware(app, MAX_BODY_BYTES)
        self._login = RequestBodyLimitMiddleware(app, MAX_LOGIN_BYTES)
        self._open = {"/healthz", "/openapi.json"}
        if is_loopback(context.settings.bind):
            self._open.add("/metrics")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app if scope["path"].startswith(f"{PREFIX}/files/") else self._limited
        if scope["path"] in (f"{PREFIX}/login", f"{PREFIX}/logout"):
            app = self._login
        elif scope["path"] not in self._open:
            objection = await run_in_threadpool(self._objection, scope)
            app = app if objection is None else objection
        await app(scope, receive, send)

    def _objection(self, scope: Scope) -> ASGIApp | None:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        with self._fleet.read() as work:
            caller = access.identify(work, token.strip()) if scheme.lower() == "bearer" else None
        if caller is None:
            message = "The API token is missing, wrong or expired. Run `edgefleet login`."
            (reply := refusal(401, "unauthorised", message)).headers["WWW-Authenticate"] = "Bearer"
            return reply
        if scope["method"] not in ("GET", "HEAD") and not caller.may_act_as("operator"):
            return refusal(403, "denied", f"{caller.name} is a viewer, and may change nothing.")
        scope["caller"] = caller
        return None


def operator_app(context: Context, telemetry: Any = None) -> FastAPI:
    # FastAPI's own documentation pages load scripts from another host.
    app = FastAPI(
        title="Edgefleet",
        version=version("edgefleet"),
        docs_url=None,
        redoc_url=None,
        telemetry=telemetry,
        redirect_slashes=False,
    )
    app.state.context, app.state.throttle = context, Throttle()
    api = APIRouter(
        prefix=PREFIX,
        dependencies=[Depends(HTTPBearer(auto_error=False))],
        responses={"4XX": {"model": Refusal}},
    )
    for module in (joining, devices, releases, rollouts, monitoring, trust, governance):
        api.include_router(module.router)
    api.include_router(governance.sessions)
    app.include_router(api)
    app.include_router(health.router)
    app.add_middleware(_Guard, context)
    explain_errors(app)
    return app
