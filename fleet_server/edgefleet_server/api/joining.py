"""Routes by which devices join: tokens, approval, and files from sites with no network."""

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from edgefleet_ota.field_report import MAX_REPORT_BYTES, SignedReport, SignedSample, plain_line
from edgefleet_ota.formats import decode
from edgefleet_server.api.common import YEAR_SECONDS, Body, Ctx, Paged, RowId, read_body
from edgefleet_server.api.enrolment import admit
from edgefleet_server.devices import join_tokens
from edgefleet_server.fleet import Fleet
from edgefleet_server.governance import audit
from edgefleet_server.installer.command import install_command
from edgefleet_server.installer.wheels import Wheels
from edgefleet_server.intake import statuses
from edgefleet_server.samples import receipts
from edgefleet_server.trust import authority

router = APIRouter(tags=["joining"])


class TokenRequest(Body):
    uses: int = Field(default=1, ge=1, le=1_000_000)
    expires_in_seconds: float = Field(default=7 * 86_400, gt=0, le=10 * YEAR_SECONDS)
    labels: dict[str, str] = Field(default={})
    needs_approval: bool = False


class JoinTokenView(BaseModel):
    id: int
    uses_left: int
    expires: float
    labels: dict[str, str]
    needs_approval: bool
    token: str | None = None  # Shown once, when it is made.


class NewJoinToken(JoinTokenView):
    installer: str | None  # The line for a new board. Null until there is a wheel of the agent.
    local_only: bool  # It names a loopback address, so no other machine can use it.


class Imported(BaseModel):
    name: str
    records: int


class ImportedSample(BaseModel):
    is_new: bool


@router.post("/join-tokens")
def create_join_token(ctx: Ctx, body: TokenRequest) -> NewJoinToken:
    with ctx.write(body) as work:
        row, token = join_tokens.create(
            work, body.uses, body.expires_in_seconds, body.labels, body.needs_approval
        )
        work.subject = str(row.id)
        return NewJoinToken(
            **row.model_dump(),
            token=token,
            installer=install_command(token) if Wheels(ctx.fleet.folder).has_agent() else None,
            local_only=ctx.settings.is_local_only,
        )


@router.get("/join-tokens")
def list_join_tokens(ctx: Ctx, page: Paged) -> list[JoinTokenView]:
    """Lists the join tokens that can still be used."""
    with ctx.fleet.read() as work:
        return [JoinTokenView(**it.model_dump()) for it in page.rows(join_tokens.usable(work))]


@router.delete("/join-tokens/{token_id}", status_code=204)
def revoke_join_token(ctx: Ctx, token_id: RowId) -> None:
    with ctx.write() as work:
        join_tokens.revoke(work, token_id)


@router.post("/enrolments")
async def admit_device(ctx: Ctx, request: Request) -> Response:
    """Takes the file from `edgefleet-agent enroll --request`, and gives the reply."""
    return await admit(ctx, request)


@router.post("/field-reports")
async def import_report(ctx: Ctx, request: Request) -> Imported:
    """Takes the first line of the file from `edgefleet-agent report`."""
    line = await read_body(request, MAX_REPORT_BYTES)

    def take() -> Imported:
        signed = decode(_plain(ctx.fleet, line), SignedReport, "report")
        with ctx.write(signed.device, signed.device) as work:
            device, records = statuses.import_report(work, signed)
            return Imported(name=device.name, records=records)

    return await run_in_threadpool(take)


@router.post("/field-reports/samples")
async def import_sample(ctx: Ctx, request: Request) -> ImportedSample:
    """Takes one later line of that file. The device's next bundle carries the receipt."""
    line = await read_body(request, MAX_REPORT_BYTES)

    def take() -> ImportedSample:
        signed = decode(_plain(ctx.fleet, line), SignedSample, "sample")
        if is_new := receipts.import_sample(ctx.fleet, signed):
            who, device = ctx.caller.name, signed.device
            audit.record_hourly(ctx.fleet, who, "import_samples", device, device)
        return ImportedSample(is_new=is_new)

    return await run_in_threadpool(take)


def _plain(fleet: Fleet, line: bytes) -> bytes:
    def key_of(fingerprint: str) -> str:
        with fleet.read() as work:
            return authority.key_to_reports(work, fingerprint)

    return plain_line(line, key_of)
