"""What the routes share: their context, and one shape for every error."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, FastAPI, Path, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from device_targets.errors import EdgefleetError, InputError, TooLargeError
from fleet_server.errors import ConflictError, DeniedError, UnknownError
from fleet_server.fleet import Fleet
from fleet_server.settings import Settings
from ota.errors import RejectedError

_STATUSES = {
    UnknownError: 404,
    TooLargeError: 413,
    InputError: 400,
    RejectedError: 400,
    DeniedError: 403,
    ConflictError: 409,
}
YEAR_SECONDS = 365 * 86_400
DIGEST_PATTERN = r"^[0-9a-f]{64}$"


@dataclass(frozen=True)
class Context:
    fleet: Fleet
    settings: Settings
    apply_trust: Callable[[], None]  # Bring the broker and listeners in line with the database.
    broker_connected: Callable[[], bool]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, str_max_length=16 * 2**20)


def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


Ctx = Annotated[Context, Depends(_context)]
RowId = Annotated[int, Path(ge=0, lt=2**31)]


def refusal(status: int, code: str, message: str) -> JSONResponse:
    text = message.encode(errors="replace").decode()
    return JSONResponse({"error": {"code": code, "message": text}}, status)


def explain_errors(app: FastAPI) -> None:
    for kind in (EdgefleetError, HTTPException, RequestValidationError, ClientDisconnect, OSError):
        app.add_exception_handler(kind, _explain)


async def read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise TooLargeError(f"The request is past the limit of {limit // 1024} KiB.")
    return bytes(body)


def _explain(_: Request, error: Exception) -> JSONResponse:
    match error:
        case EdgefleetError():
            status = next((it for kind, it in _STATUSES.items() if isinstance(error, kind)), 500)
            return refusal(status, error.code, str(error))
        case HTTPException():
            return refusal(error.status_code, "http", error.detail)
        case RequestValidationError():
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"][1:])) or "The request"
            return refusal(422, InputError.code, f"{where}: {first['msg']}.")
        case OSError():
            return refusal(507, "disk", f"The server cannot use its disk: {error.strerror}.")
    return refusal(400, "http", "The request was cut short.")
