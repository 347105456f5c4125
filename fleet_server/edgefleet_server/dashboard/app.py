"""Puts the pages together, under the headers that keep other sites and scripts out of them."""

from fastapi import FastAPI, Request, Response
from starlette.datastructures import MutableHeaders
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edgefleet_server.api.common import explain, explain_errors, refusal
from edgefleet_server.dashboard import rendering
from edgefleet_server.dashboard.pages import (
    alerts,
    audit,
    camera,
    camera_forms,
    device,
    device_log,
    device_settings,
    devices,
    login,
    new_rollout,
    overview,
    releases,
    rollouts,
    samples,
    settings,
)

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; media-src 'self'; connect-src 'self'; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
}


def dashboard_app() -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for module in (login, overview, devices, device, camera_forms, releases, new_rollout, rollouts):
        app.include_router(module.router)
    for module in (camera, device_log, device_settings, samples, alerts, audit, settings):
        app.include_router(module.router)
    app.mount(rendering.ASSETS, StaticFiles(directory=rendering.STATIC))
    app.add_middleware(_with_headers)
    explain_errors(app, _present)
    return app


def _with_headers(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def add(message: Message) -> None:
            if message["type"] == "http.response.start":
                lasting = message["status"] < 400 and scope["path"].startswith(rendering.ASSETS)
                caching = "max-age=31536000, immutable" if lasting else "no-store"
                MutableHeaders(scope=message).update(HEADERS | {"Cache-Control": caching})
            await send(message)

        await app(scope, receive, add)

    return serve


def _present(request: Request, error: Exception) -> Response:
    status, code, message = explain(error)
    if request.method != "GET":
        return refusal(status, code, message)
    return rendering.render(request, "error", status=status, message=message)
