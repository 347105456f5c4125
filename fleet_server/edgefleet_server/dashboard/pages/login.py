"""Logging in and out. These pages work without script."""

import re
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse

from edgefleet_common.errors import EdgefleetError
from edgefleet_server.api import governance
from edgefleet_server.api.common import Ctx, explain
from edgefleet_server.api.guard import cookie_name
from edgefleet_server.dashboard.forms import Done, checked
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.errors import DeniedError
from edgefleet_server.governance import access, audit, browser_sessions
from edgefleet_server.governance.access import Caller

router = APIRouter()


async def _fields(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await request.body()).decode(errors="replace")))


@router.get("/login")
def login_page(ctx: Ctx, link: str = "", next: str = "/") -> Response:
    if not link:
        return render(ctx.request, "login", next=next, name="", problem=None)
    with ctx.fleet.read() as work:
        caller = browser_sessions.identify(work, link, is_link=True)
    if caller:
        return _admit(ctx, caller, next, "by a link")
    problem = "That link has expired. `edgefleet dashboard` prints a new one."
    return render(ctx.request, "login", status=403, next=next, name="", problem=problem)


@router.post("/login")
def log_in(ctx: Ctx, fields: Annotated[dict[str, str], Depends(_fields)]) -> Response:
    name, wanted = fields.get("name", "").strip(), fields.get("next", "/")
    try:
        if _from_elsewhere(ctx.request):
            raise DeniedError("That login came from another site. Log in here.")
        if not (token := (typed := fields.get("token", "").strip())):
            if not name:
                raise DeniedError("Give your name and password, or an API token.")
            login = checked(governance.Login, name=name, password=fields.get("password", ""))
            token = governance.log_in(ctx, login).token or ""
        with ctx.fleet.read() as work:
            if (caller := access.identify(work, token)) is None:
                raise DeniedError("That API token is wrong, or has expired.")
    except EdgefleetError as error:
        status, _, problem = explain(error)
        return render(ctx.request, "login", status=status, next=wanted, name=name, problem=problem)
    return _admit(ctx, caller, wanted, "by an API token" if typed else None)


@router.post("/logout")
def log_out(ctx: Ctx, response: Response) -> Done:
    with ctx.fleet.write() as work:
        browser_sessions.end(work, ctx.request.scope["session_secret"])
    response.delete_cookie(cookie_name(ctx))
    return Done(go="/login")


def _admit(ctx: Ctx, caller: Caller, wanted: str, how: str | None) -> Response:
    """Starts a browser session. `how` is for the audit log, unless the login is there already."""
    with ctx.fleet.write() as work:
        secret = browser_sessions.begin(work, caller)
        if how:
            audit.record(work, caller.name, "log_in", how)
    reply = RedirectResponse(wanted if re.fullmatch(r"/\w[!-~]*", wanted) else "/", 303)
    secure = ctx.request.scope["scheme"] == "https"
    reply.set_cookie(cookie_name(ctx), secret, access.SESSION_SECONDS, secure=secure, httponly=True)
    return reply


def _from_elsewhere(request: Request) -> bool:
    """Whether another site sent the form. With no CSRF token yet, the browser's headers decide."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
