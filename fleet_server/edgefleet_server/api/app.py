"""Builds the operator's API, and serves an application on a thread of its own."""

import socket
import ssl
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer

from edgefleet_server.api import (
    audit,
    cameras,
    capture,
    commands,
    comparisons,
    device_settings,
    devices,
    governance,
    health,
    installer,
    joining,
    monitoring,
    releases,
    rollouts,
    samples,
    trust,
)
from edgefleet_server.api.common import PREFIX, Context, Refusal, explain_errors
from edgefleet_server.api.guard import Guard
from edgefleet_server.governance.failed_logins import FailedLogins, Throttle


def operator_app(context: Context, dashboard: FastAPI, telemetry: Any = None) -> FastAPI:
    # FastAPI's own documentation pages load scripts from another host.
    app = FastAPI(
        title="Edgefleet",
        version=version("edgefleet"),
        docs_url=None,
        redoc_url=None,
        telemetry=telemetry,
        redirect_slashes=False,
        lifespan=_lifespan,
    )
    app.state.context, app.state.throttle = context, Throttle()
    dashboard.state = app.state
    include = partial(
        app.include_router,
        prefix=PREFIX,
        dependencies=[Depends(HTTPBearer(auto_error=False))],
        responses={"4XX": {"model": Refusal}},
    )
    for module in (
        joining,
        installer,
        devices,
        device_settings,
        commands,
        cameras,
        capture,
        samples,
        releases,
        comparisons,
        rollouts,
        monitoring,
        trust,
        governance,
        audit,
    ):
        include(module.router)
    include(governance.sessions)
    app.include_router(health.router)
    app.add_middleware(Guard, context, dashboard)
    explain_errors(app)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.failed_logins = FailedLogins(app.state.context.fleet)
    yield
    app.state.failed_logins.write()


@contextmanager
def serving(app: FastAPI, listener: socket.socket, tls: ssl.SSLContext | None) -> Iterator[None]:
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="on",
        ws="none",
        timeout_graceful_shutdown=5,
    )
    config.load()
    config.ssl = tls  # Our own context, so that a renewed certificate needs no restart.
    server = uvicorn.Server(config)
    (thread := threading.Thread(target=server.run, args=([listener],), name="http")).start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
