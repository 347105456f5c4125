"""The HTTPS port that devices use. It is separate, so the operator's API can stay on loopback."""

from collections.abc import Callable
from typing import TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool

from edgefleet_ota import enrolment as contract
from edgefleet_ota.enrolment import Authorities, Credentials, EnrolRequest, RenewRequest
from edgefleet_ota.formats import decode
from edgefleet_ota.leaving import LEAVE_PATH, LeaveRequest
from edgefleet_server.api import installer
from edgefleet_server.api.common import Context, Ctx, explain_errors, read_body
from edgefleet_server.fleet import Fleet
from edgefleet_server.intake import enrolment, leaving
from edgefleet_server.trust import authority, repository

T = TypeVar("T")


def enrolment_app(context: Context) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.context = context
    app.get(contract.AUTHORITIES_PATH)(_authorities)
    app.post(contract.ENROLL_PATH)(_enrol)
    app.post(contract.RENEW_PATH)(_renew)
    app.post(LEAVE_PATH)(_leave)
    app.include_router(installer.for_boards)
    explain_errors(app)
    return app


async def admit(ctx: Ctx, request: Request) -> Response:
    return await _exchange(ctx, request, EnrolRequest, enrolment.admit)


async def _enrol(ctx: Ctx, request: Request) -> Response:
    return await _exchange(ctx, request, EnrolRequest, enrolment.enrol)


async def _renew(ctx: Ctx, request: Request) -> Response:
    return await _exchange(ctx, request, RenewRequest, enrolment.renew)


async def _leave(ctx: Ctx, request: Request) -> Response:
    """Revokes simulated devices. The broker blocks them soon after, at its next check."""
    asked = decode(await read_body(request, contract.MAX_REQUEST_BYTES), LeaveRequest, "request")
    await run_in_threadpool(leaving.leave, ctx.fleet, asked)
    return Response(status_code=204)


def _authorities(ctx: Ctx) -> Response:
    with ctx.fleet.read() as work:
        chain_of = authority.chain_of(work, repository.trust(work).fleet.authority)
        return _json(Authorities(tuple(row.certificate for row in chain_of)))


async def _exchange(
    ctx: Context, request: Request, kind: type[T], grant: Callable[[Fleet, T], Credentials]
) -> Response:
    asked = decode(await read_body(request, contract.MAX_REQUEST_BYTES), kind, "request")
    return _json(await run_in_threadpool(grant, ctx.fleet, asked))


def _json(document: object) -> Response:
    return Response(msgspec.json.encode(document), media_type="application/json")
