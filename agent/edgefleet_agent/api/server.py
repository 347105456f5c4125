"""Puts the routes together and serves them."""

import asyncio
import hmac
import socket
import threading
import time
from collections.abc import Mapping

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from edgefleet_agent.api import v1, v2
from edgefleet_agent.api.admission import Admission
from edgefleet_agent.api.connections import ACCEPTED_AT_ONCE, BACKLOG, Connections
from edgefleet_agent.api.replies import explain
from edgefleet_agent.cameras.feed import Feed
from edgefleet_agent.device import Device
from edgefleet_common.errors import EdgefleetError

_OPEN_PATH = "/v2/health/live"
DRAIN_SECONDS = 2


class _Server(uvicorn.Server):
    is_relieved = False  # Another agent follows on the same sockets.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():  # asyncio has one number for both.
            listener.listen(BACKLOG)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.is_relieved:
            await self._drain()
        await super().shutdown(sockets)

    async def _drain(self) -> None:
        """uvicorn alone closes a connection whose request is still on its way."""
        for server in self.servers:
            server.close()
        state, deadline = self.server_state, time.monotonic() + DRAIN_SECONDS
        state.default_headers = [*state.default_headers, (b"connection", b"close")]
        await asyncio.sleep(0.1)  # For those that were accepted a moment ago.
        while state.connections and time.monotonic() < deadline:
            await asyncio.sleep(0.02)


def serve(
    device: Device,
    feeds: Mapping[str, Feed],
    listeners: list[socket.socket],
    token: str | None,
    stop: threading.Event,
) -> None:
    """Until `stop` is set. Requests in hand are then answered first."""
    admission = Admission(device.stations)

    def metrics(_: Request) -> Response:
        from edgefleet_agent.api.prometheus import exposition  # Not every device is scraped.

        return exposition(device, admission)

    routes = [
        *v1.Routes(device, admission, feeds, stop).routes,
        *v2.Routes(device.stations, admission).routes,
        Route("/metrics", metrics),
    ]
    handlers = dict.fromkeys((EdgefleetError, HTTPException, ClientDisconnect), explain)
    app: ASGIApp = Starlette(routes=routes, exception_handlers=handlers)
    config = uvicorn.Config(
        _guarded(app, token) if token else app,
        interface="asgi3",
        http=Connections().protocol(),
        backlog=ACCEPTED_AT_ONCE,
        log_config=None,
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=10,
    )
    server = _Server(config)
    # Off the main thread, so that uvicorn leaves the signals alone.
    thread = threading.Thread(target=server.run, args=(listeners,), name="api")
    thread.start()
    while thread.is_alive() and not stop.wait(1):
        pass
    server.is_relieved = device.updater.is_switching
    server.should_exit = True
    thread.join()
    if not stop.is_set():
        raise EdgefleetError("The local API stopped by itself.")


def _guarded(app: ASGIApp, token: str) -> ASGIApp:
    """On the Unix socket, the file's permissions decide."""
    expected = f"bearer {token}".encode()

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, shown = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = hmac.compare_digest(f"{scheme.lower()} {shown}".encode(), expected)
        if matches or not scope.get("client") or scope["path"] == _OPEN_PATH:
            await app(scope, receive, send)
        else:
            error = HTTPException(401, "Send the agent's token: Authorization: Bearer TOKEN")
            await explain(Request(scope), error)(scope, receive, send)

    return guard
