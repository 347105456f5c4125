"""What the routes share: their context, and one shape for every error."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, FastAPI, Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, StringConstraints
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from edgefleet_common.errors import EdgefleetError, InputError, TooLargeError
from edgefleet_ota.comparison import ChangesError
from edgefleet_ota.errors import RejectedError
from edgefleet_ota.formats import NAME_PATTERN
from edgefleet_server.api import validation
from edgefleet_server.errors import (
    ConflictError,
    DeniedError,
    StoreError,
    ThrottledError,
    UnknownError,
)
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.governance import audit
from edgefleet_server.governance.access import Caller
from edgefleet_server.mqtt.gateway import Gateway
from edgefleet_server.settings import Settings
from edgefleet_server.store.columns import LAST_ID
from edgefleet_server.store.results import Results

log = logging.getLogger(__name__)

_STATUSES = {
    UnknownError: 404,
    TooLargeError: 413,
    InputError: 400,
    RejectedError: 400,
    DeniedError: 403,
    ThrottledError: 429,
    ConflictError: 409,
    ChangesError: 409,
}
T = TypeVar("T")
PREFIX = "/api/v1"
PAGE_ITEMS = 1000
MAX_SUBJECT = 2000
YEAR_SECONDS = 365 * 86_400
DIGEST_PATTERN = validation.DIGEST_PATTERN


@dataclass(frozen=True)
class Context:
    fleet: Fleet
    settings: Settings
    apply_trust: Callable[[], None]  # Bring the broker and listeners in line with the database.
    gateway: Gateway


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, str_max_length=16 * 2**20)


@dataclass(frozen=True)
class Call(Context):
    """One request, and who made it."""

    caller: Caller
    request: Request

    @contextmanager
    def write(self, details: object = "", device: str | None = None) -> Iterator[Work]:
        """Opens a transaction that ends with a line in the audit log. `device` is a device's id."""
        with self.fleet.write() as work:
            yield work
            told = (
                details.model_dump_json(exclude_defaults=True)
                if isinstance(details, BaseModel)
                else details
            )
            subject = " ".join(
                str(it)
                for it in (*self.request.path_params.values(), work.subject, told)
                if it != ""
            )
            action = self.request.scope["route"].name
            audit.record(work, self.caller.name, action, subject[:MAX_SUBJECT], device)


@dataclass(frozen=True)
class Page:
    """The `limit` and `offset` of a list. The header X-Total-Count gives its whole length."""

    response: Response
    limit: Annotated[int, Query(ge=0, le=PAGE_ITEMS)] = PAGE_ITEMS
    offset: Annotated[int, Query(ge=0, lt=2**31)] = 0

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.limit)

    def of(self, items: Sequence[T]) -> Sequence[T]:
        self.response.headers["X-Total-Count"] = str(len(items))
        return items[self.span]

    def rows(self, results: Results[T]) -> Sequence[T]:
        self.response.headers["X-Total-Count"] = str(results.count())
        return results.page(self.offset, self.limit)


class Problem(BaseModel):
    code: str
    message: str


class Refusal(BaseModel):
    error: Problem


def _call(request: Request) -> Call:
    caller = request.scope.get("caller", Caller("", ""))
    return Call(**vars(request.app.state.context), caller=caller, request=request)


def _needs(role: str, request: Request) -> None:
    if not (caller := request.scope["caller"]).may_act_as(role):
        raise DeniedError(f"That needs the {role} role, and {caller.name} is {caller.role}.")


def _admin(request: Request) -> None:
    _needs("admin", request)


def _operator(request: Request) -> None:
    _needs("operator", request)


def require_samples(request: Request) -> None:
    if not (caller := request.scope["caller"]).samples:
        advice = (
            f"give it with `edgefleet user set {caller.name} --samples`"
            if caller.is_user
            else "make a token with `edgefleet api-token create NAME --samples`"
        )
        raise DeniedError(
            f"That needs the permission for samples, which {caller.name} lacks. "
            f"An admin can {advice}."
        )


Ctx = Annotated[Call, Depends(_call)]
Paged = Annotated[Page, Depends()]
ADMIN = [Depends(_admin)]
SAMPLES = [Depends(require_samples)]
OPERATOR = [Depends(_operator)]  # For reading. The guard asks it of every change.
Select = Annotated[list[str] | None, Query(description="key=value, for each label to match")]
Word = Annotated[str, StringConstraints(pattern=f"^{NAME_PATTERN}$")]
RowId = Annotated[int, Path(ge=0, le=LAST_ID)]


def refusal(status: int, code: str, message: str) -> JSONResponse:
    text = message.encode(errors="replace").decode()
    return JSONResponse({"error": {"code": code, "message": text}}, status)


def explain_errors(
    app: FastAPI, present: Callable[[Request, Exception], Response] | None = None
) -> None:
    kinds = (EdgefleetError, HTTPException, RequestValidationError, ClientDisconnect, OSError)
    for kind in kinds:
        app.add_exception_handler(kind, present or _as_json)


async def read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise TooLargeError(f"The request is past the limit of {limit // 1024} KiB.")
    return bytes(body)


def explain(error: Exception) -> tuple[int, str, str]:
    """Returns the HTTP status, the code and the message for an error."""
    match error:
        case StoreError():  # Strangers can get this reply, so it names no host.
            log.warning("%s", error)
            return 503, error.code, "The server cannot use its database or storage. See its log."
        case EdgefleetError():
            status = next((it for kind, it in _STATUSES.items() if isinstance(error, kind)), 500)
            return status, error.code, str(error)
        case HTTPException():
            return error.status_code, "http", error.detail
        case RequestValidationError():
            first = error.errors()[0]
            return 422, InputError.code, validation.in_words(first, first["loc"][1:])
        case OSError():
            return 507, "disk", f"The server cannot use its disk: {error.strerror}."
    return 400, "http", "The request was cut short."


def _as_json(_: Request, error: Exception) -> JSONResponse:
    reply = refusal(*explain(error))
    if isinstance(error, HTTPException):
        reply.headers.update(error.headers or {})
    return reply
