"""Decides who is asking, before a byte of the body is read. A route is closed unless named here.

A program shows a token. A browser shows its session's cookie, and for any change also a header
that only our own pages know. Both then reach the same routes under the same roles.
"""

import hmac
from urllib.parse import urlencode

from starlette.concurrency import run_in_threadpool
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from edgefleet_common.listen import is_loopback
from edgefleet_ota.field_report import MAX_REPORT_BYTES
from edgefleet_server.api.common import PREFIX, Context, explain, refusal
from edgefleet_server.errors import StoreError
from edgefleet_server.governance import access, browser_sessions

MAX_BODY_BYTES = MAX_REPORT_BYTES  # The largest that is not an upload.
MAX_OPEN_BODY_BYTES = 2**14
CSRF_HEADER = "Edgefleet-CSRF"

_FOR_PROGRAMS = ("/api/", "/healthz", "/livez", "/metrics", "/openapi.json")
_OPEN = frozenset(
    {"/healthz", "/livez", "/openapi.json", "/login", f"{PREFIX}/login", f"{PREFIX}/logout"}
)
_VIEWERS_MAY_POST = frozenset({"/logout", f"{PREFIX}/login-links"})


def cookie_name(context: Context) -> str:
    """Names the session cookie after the port, as browsers share cookies between a host's ports."""
    return f"edgefleet-{'replicas' if context.settings.replicas else context.settings.port}"


class Guard:
    def __init__(self, app: ASGIApp, context: Context, dashboard: ASGIApp) -> None:
        self._api, self._dashboard, self._context = app, dashboard, context
        self._open = _OPEN | ({"/metrics"} if is_loopback(context.settings.bind) else set())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._api(scope, receive, send)
            return
        path = scope["path"]
        app = self._api if path.startswith(_FOR_PROGRAMS) else self._dashboard
        if path in self._open or path.startswith("/static/"):
            app = RequestBodyLimitMiddleware(app, MAX_OPEN_BODY_BYTES)
        elif objection := await run_in_threadpool(self._authorise, Request(scope)):
            app = objection
        elif not path.startswith((f"{PREFIX}/files/", f"{PREFIX}/wheels/")):
            app = RequestBodyLimitMiddleware(app, MAX_BODY_BYTES)
        await app(scope, receive, send)

    def _authorise(self, request: Request) -> Response | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        bearer = scheme.lower() == "bearer"
        session = "" if bearer else request.cookies.get(cookie_name(self._context), "")
        identify = access.identify if bearer else browser_sessions.identify
        try:
            with self._context.fleet.read() as work:
                caller = identify(work, token.strip() if bearer else session)
        except StoreError as error:
            return refusal(*explain(error))
        if caller is None:
            return _not_logged_in(request)
        if request.method not in ("GET", "HEAD"):
            shown = request.headers.get(CSRF_HEADER, "").encode()
            if session and not hmac.compare_digest(
                shown, browser_sessions.csrf_token(session).encode()
            ):
                return refusal(403, "csrf", "That did not come from this session's page. Reload.")
            if not caller.may_act_as("operator") and request.scope["path"] not in _VIEWERS_MAY_POST:
                return refusal(403, "denied", f"{caller.name} is a viewer, and may change nothing.")
        request.scope["caller"], request.scope["session_secret"] = caller, session
        return None


def _not_logged_in(request: Request) -> Response:
    path, query = request.scope["path"], request.scope["query_string"].decode("latin-1")
    if path == "/logout":  # The session has ended already, which is all that was asked.
        return JSONResponse({"go": "/login"})
    if request.method == "GET" and not path.startswith(_FOR_PROGRAMS):
        path = path.removesuffix(".csv")  # A login leads to the list, because a file shows no page.
        wanted = f"{path}?{query}" if query else path
        return RedirectResponse("/login" + f"?{urlencode({'next': wanted})}" * (wanted != "/"), 303)
    message = "The API token is missing, wrong or expired. Run `edgefleet login`."
    (reply := refusal(401, "unauthorised", message)).headers["WWW-Authenticate"] = "Bearer"
    return reply
