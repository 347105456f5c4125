"""Turns a template and its values into a page. Every value is escaped."""

from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from edgefleet_common.units import as_toml, duration
from edgefleet_ota.agent_release import BASE_VERSION
from edgefleet_ota.formats import digest_of
from edgefleet_ota.manifest import AGENT
from edgefleet_server.dashboard import formatting, scores
from edgefleet_server.fleet import Work
from edgefleet_server.governance import browser_sessions
from edgefleet_server.queries import alert_search

STATIC = Path(__file__).with_name("static")
_CONTENTS = b"".join(path.read_bytes() for path in sorted(STATIC.iterdir()))
ASSETS = (
    f"/static/{digest_of(_CONTENTS)[:12]}"  # It changes with them, so they are cached for good.
)


def render(
    request: Request, template: str, work: Work | None = None, status: int = 200, **values: Any
) -> HTMLResponse:
    if work is None:
        with request.app.state.context.fleet.read() as own:
            return render(request, template, own, status, **values)
    caller, secret = request.scope.get("caller"), request.scope.get("session_secret", "")
    html = _TEMPLATES.get_template(f"{template}.html").render(
        assets=ASSETS,
        path=request.scope["path"],
        query=request.query_params,
        here=_linker(request),
        now=work.now,
        status=status,
        user=caller,
        operator=bool(caller and caller.may_act_as("operator")),
        admin=bool(caller and caller.may_act_as("admin")),
        csrf=browser_sessions.csrf_token(secret) if secret else "",
        open_alerts=caller and alert_search.matching(work).count(),
        **values,
    )
    return HTMLResponse(html.encode(errors="replace"), status)


def link(path: str, /, **parameters: object) -> str:
    query = urlencode({name: it for name, it in parameters.items() if it not in (None, "")})
    return f"{path}?{query}" if query else path


def _linker(request: Request) -> Callable[..., str]:
    """Makes links to this page with other parameters. Any change leads back to the first page."""

    def here(path: str = request.scope["path"], /, **changes: object) -> str:
        return link(path, **{**request.query_params, "page": None, **changes})

    return here


def _time(seconds: float | None, form: str = "full") -> Markup:
    """Formats a time in UTC. The browser rewrites it in local time, with its age."""
    if seconds is None:
        return Markup('<span class="quiet">Never</span>')
    moment = datetime.fromtimestamp(seconds, timezone.utc)
    return Markup('<time datetime="{}" data-form="{}">{}</time>').format(
        moment.isoformat(timespec="seconds"), form, f"{moment:%Y-%m-%d %H:%M} UTC"
    )


_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals.update(link=link, assets=ASSETS, AGENT=AGENT, BASE_VERSION=BASE_VERSION)
_TEMPLATES.tests.update(unlabelled=scores.is_unlabelled, prefixed=str.startswith)
_TEMPLATES.filters.update(
    time=_time,
    duration=duration,
    toml=as_toml,
    number=formatting.number,
    counted=formatting.counted,
    size=formatting.size,
    ms=formatting.milliseconds,
    percent=formatting.percent,
    signed=formatting.signed,
    sentence=formatting.sentence,
    accuracy_change=formatting.accuracy_change,
)
