"""JSON replies, and the status that goes with each error."""

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from edgefleet_agent.serving.call import NotServingError
from edgefleet_agent.serving.stations import UnknownModelError
from edgefleet_common.errors import EdgefleetError, InputError, TooLargeError

_STATUSES = {TooLargeError: 413, InputError: 400, UnknownModelError: 404, NotServingError: 503}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def json_reply(document: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(document), status, _HEADERS.get(status), "application/json")


def explain(request: Request, error: Exception) -> Response:
    status, code, message = 400, "http", "The request was cut short."
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, EdgefleetError):
        status = next((it for kind, it in _STATUSES.items() if isinstance(error, kind)), 500)
        code, message = error.code, str(error)
    in_v2 = request.scope["path"].startswith("/v2")  # That protocol's errors are plain strings.
    return json_reply({"error": message if in_v2 else {"code": code, "message": message}}, status)
