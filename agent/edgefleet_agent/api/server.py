"""Puts the routes together and serves them."""

import asyncio
import hmac
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from edgefleet_agent.api import open_ai
from edgefleet_agent.api.admission import Admission
from edgefleet_agent.api.connections import ACCEPTED_AT_ONCE, BACKLOG, Connections, connection_of
from edgefleet_agent.api.open_ai.protocol import error_fields, has_own_errors
from edgefleet_agent.api.routes import DeviceView, V1Routes, V2Routes, json_reply
from edgefleet_agent.api.sample_routes import SampleRoutes
from edgefleet_agent.serving.call import NotServingError, UnknownModelError
from edgefleet_common.errors import EdgefleetError, InputError, TooLargeError

_STATUSES = {TooLargeError: 413, InputError: 400, UnknownModelError: 404, NotServingError: 503}
_OPEN_PATH = "/v2/health/live"
DRAIN_SECONDS = 2
DISCARD_SECONDS = 10


class _Server(uvicorn.Server):
    has_successor = False  # Another agent follows on the same sockets.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():  # asyncio has one number for both.
            listener.listen(BACKLOG)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.has_successor:
            await self._drain()
        await super().shutdown(sockets)

    async def _drain(self) -> None:
        """Waits for requests that are still on their way, which uvicorn alone would cut off."""
        for server in self.servers:
            server.close()
        state, deadline = self.server_state, time.monotonic() + DRAIN_SECONDS
        state.default_headers = [*state.default_headers, (b"connection", b"close")]
        await asyncio.sleep(0.1)  # For those that were accepted a moment ago.
        while state.connections and time.monotonic() < deadline:
            await asyncio.sleep(0.02)


def serve(
    device: DeviceView,
    listeners: list[socket.socket],
    token: str | None,
    stop: threading.Event,
    has_successor: Callable[[], bool] = lambda: False,
) -> None:
    """Serves until `stop` is set, and then answers the requests in hand.

    `has_successor` says at that time whether another agent follows on the same sockets.
    """
    admission = Admission(device.dispatchers)

    def metrics(_: Request) -> Response:
        from edgefleet_agent.api.prometheus import exposition  # Not every device is scraped.

        return exposition(device, admission)

    own = V1Routes(device, admission, stop, has_token=bool(token))
    routes = [
        *own.routes,
        *open_ai.routes(device, admission),
        *SampleRoutes(device, own.check_host).routes,
        *V2Routes(device.dispatchers, admission).routes,
        Route("/metrics", metrics),
    ]
    handlers = dict.fromkeys((EdgefleetError, HTTPException, ClientDisconnect), _refuse)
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
    server.has_successor = has_successor()
    server.should_exit = True
    thread.join()
    if not stop.is_set():
        raise EdgefleetError("The local API stopped by itself.")


async def _refuse(request: Request, error: Exception) -> Response:
    reply = _error_reply(request, error)
    if reply.status_code not in (408, 413):
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(_discard_body(request), DISCARD_SECONDS)
    return reply


async def _discard_body(request: Request) -> None:
    """Reads what is left, or closing the connection would reset it before the reply is read."""
    cycle = connection_of(request).cycle
    while cycle.more_body and not (cycle.keep_alive or cycle.waiting_for_100_continue):
        if (await request.receive())["type"] == "http.disconnect":
            return


def _error_reply(request: Request, error: Exception) -> Response:
    status, code, message = 400, "http", "The request was cut short."
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, EdgefleetError):
        status = next((it for kind, it in _STATUSES.items() if isinstance(error, kind)), 500)
        code, message = error.code, str(error)
    if has_own_errors(request.scope["path"]):
        return json_reply({"error": error_fields(status, code, message)}, status)
    in_v2 = request.scope["path"].startswith("/v2")  # That protocol's errors are plain strings.
    return json_reply({"error": message if in_v2 else {"code": code, "message": message}}, status)


def _guarded(app: ASGIApp, token: str) -> ASGIApp:
    """Requires the token on the port. On the Unix socket, the file's permissions decide."""
    expected = f"bearer {token}".encode()

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, shown = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = hmac.compare_digest(f"{scheme.lower()} {shown}".encode(), expected)
        if matches or not scope.get("client") or scope["path"] == _OPEN_PATH:
            await app(scope, receive, send)
        else:
            error = HTTPException(401, "Send the agent's token: Authorization: Bearer TOKEN")
            await _error_reply(Request(scope), error)(scope, receive, send)

    return guard
