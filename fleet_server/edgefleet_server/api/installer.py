"""Routes for the installer: its wheels, for operators, and all of it, for new boards."""

import ssl
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool

from edgefleet_common.errors import TooLargeError
from edgefleet_server.api.common import ADMIN, Ctx, Paged, Word
from edgefleet_server.devices import inventory, join_tokens
from edgefleet_server.installer import command, script
from edgefleet_server.installer.wheels import MAX_WHEEL_BYTES, Wheels, WheelView
from edgefleet_server.trust import authority, repository

router = APIRouter(tags=["joining"])
for_boards = APIRouter(prefix=command.PATH)  # On the enrolment port.


class Offer(BaseModel):
    wheels: list[WheelView]
    can_enrol: bool  # Whether the token has a use left.


@router.get("/wheels")
def list_wheels(ctx: Ctx, page: Paged) -> list[WheelView]:
    """Lists the wheels that the installer takes to new boards."""
    return list(page.of(Wheels(ctx.fleet.folder).listing()))


@router.put("/wheels/{file}", dependencies=ADMIN)
async def add_wheel(ctx: Ctx, file: str, request: Request) -> WheelView:
    """Stores a wheel, or replaces the one of that name. New boards install it as root."""
    wheels = Wheels(ctx.fleet.folder)

    def keep() -> WheelView:
        wheels.check(draft, file)
        with ctx.write():
            return wheels.keep(draft, file)

    with wheels.draft(file) as draft:
        with draft.open("wb") as out:
            async for piece in request.stream():
                if out.tell() + len(piece) > MAX_WHEEL_BYTES:
                    raise TooLargeError(f"A wheel has at most {MAX_WHEEL_BYTES >> 30} GiB.")
                out.write(piece)
        return await run_in_threadpool(keep)


@router.delete("/wheels/{file}", status_code=204, dependencies=ADMIN)
def remove_wheel(ctx: Ctx, file: str) -> None:
    with ctx.write():
        Wheels(ctx.fleet.folder).find(file).unlink()


def _uses_left(ctx: Ctx, authorization: Annotated[str, Header()] = "") -> int:
    with ctx.fleet.read() as work:
        return join_tokens.uses_left(work, authorization.removeprefix("Bearer "))


@for_boards.get("/authorities/{sha256}")
def _authority(ctx: Ctx, sha256: str) -> Response:
    with ctx.fleet.read() as work:
        for row in authority.chain_of(work, repository.trust(work).fleet.authority):
            if row.fingerprint == sha256:
                der = ssl.PEM_cert_to_DER_cert(row.certificate)
                return Response(der, media_type="application/pkix-cert")
    # Not 404: the line would show only the status, whereas a wrong hash gets its own message.
    return Response()


@for_boards.get("/script")
def _script() -> Response:
    return Response(script.text(), media_type="text/plain")


@for_boards.get("/wheels")
def _offer(
    ctx: Ctx,
    uses_left: Annotated[int, Depends(_uses_left)],
    python: Annotated[str, Query(pattern=r"^cp3[0-9]{1,2}$")],
    architecture: Annotated[str, Query(max_length=32)],
) -> Offer:
    wheels = Wheels(ctx.fleet.folder).for_platform(python, architecture)
    return Offer(wheels=wheels, can_enrol=uses_left > 0)


@for_boards.get("/devices/{device_id}", dependencies=[Depends(_uses_left)])
def _membership(ctx: Ctx, device_id: Word) -> Literal["enrolled", "revoked", "unknown"]:
    with ctx.fleet.read() as work:
        device = next(inventory.load(work, [device_id]), None)
        return "unknown" if device is None else "revoked" if device.revoked else "enrolled"


@for_boards.get("/wheels/{file}", dependencies=[Depends(_uses_left)])
def _wheel(ctx: Ctx, file: str) -> FileResponse:
    return FileResponse(Wheels(ctx.fleet.folder).find(file), media_type="application/zip")
