"""The operator's API."""

from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI
from fastapi.security import HTTPBearer
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from fleet_server import access
from fleet_server.api import devices, health, releases, rollouts, trust
from fleet_server.api.common import Context, explain_errors, refusal
from ota.field_report import MAX_REPORT_BYTES
from ota.listen import is_loopback

PREFIX = "/api/v1"
MAX_BODY_BYTES = MAX_REPORT_BYTES  # The largest that is not an upload.


class _Guard:
    """Checks the token before a byte of the body is read. A route is closed unless named here."""

    def __init__(self, app: ASGIApp, context: Context) -> None:
        self._app, self._fleet = app, context.fleet
        self._limited = RequestBodyLimitMiddleware(app, MAX_BODY_BYTES)
        self._open = {"/healthz", "/openapi.json"}
        if is_loopback(context.settings.bind):
            self._open.add("/metrics")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app if scope["path"].startswith(f"{PREFIX}/files/") else self._limited
        if scope["path"] not in self._open and not await run_in_threadpool(self._admits, scope):
            message = (
                f"The API token is missing or wrong. The server's is in its {access.ADMIN_FILE}."
            )
            app = response = refusal(401, "unauthorised", message)
            response.headers["WWW-Authenticate"] = "Bearer"
        await app(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        with self._fleet.read() as work:
            return scheme.lower() == "bearer" and access.is_valid(work, token.strip())


def operator_app(context: Context) -> FastAPI:
    # FastAPI's own documentation pages load scripts from another host.
    app = FastAPI(title="Edgefleet", version=version("edgefleet"), docs_url=None, redoc_url=None)
    app.state.context = context
    api = APIRouter(prefix=PREFIX, dependencies=[Depends(HTTPBearer(auto_error=False))])
    for module in (devices, releases, rollouts, trust):
        api.include_router(module.router)
    app.include_router(api)
    app.include_router(health.router)
    app.add_middleware(_Guard, context)
    explain_errors(app)
    return app
