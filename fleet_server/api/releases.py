"""Routes for files, releases and offline bundles."""

from contextlib import ExitStack
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from fastapi.responses import FileResponse
from pydantic import Field
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool

from device_targets.errors import InputError, TooLargeError
from fleet_server.api.common import DIGEST_PATTERN, YEAR_SECONDS, Body, Ctx
from fleet_server.registry import bundles, releases, withdrawal
from ota.bundle import write_bundle
from ota.manifest import MAX_FILE_BYTES

router = APIRouter(tags=["releases"])

Sha256 = Annotated[str, Path(pattern=DIGEST_PATTERN)]
_SIGNED = "The next targets metadata, where the release key is kept off the server."


class Publication(Body):
    manifests: list[Annotated[str, Field(pattern=DIGEST_PATTERN)]] = Field(
        min_length=1, max_length=releases.MAX_ARTIFACTS
    )
    targets: str | None = Field(default=None, description=_SIGNED)


class Withdrawal(Body):
    targets: str | None = Field(default=None, description=_SIGNED)


class Export(Body):
    select: dict[str, str] = Field(default={})
    valid_seconds: float = Field(default=90 * 86_400, gt=0, le=2 * YEAR_SECONDS)


@router.head("/files/{sha256}", response_class=Response)
def has_file(ctx: Ctx, sha256: Sha256) -> Response:
    """200 if the server holds it undamaged, so that an upload also repairs."""
    return Response(status_code=200 if ctx.fleet.blobs.is_sound(sha256) else 404)


@router.put("/files/{sha256}", status_code=204)
async def upload_file(ctx: Ctx, sha256: Sha256, request: Request) -> None:
    with ctx.fleet.blobs.draft() as draft:
        with draft.open("wb") as file:
            async for piece in request.stream():
                if file.tell() + len(piece) > MAX_FILE_BYTES:
                    raise TooLargeError(f"A file has at most {MAX_FILE_BYTES >> 30} GiB.")
                file.write(piece)
        if not await run_in_threadpool(ctx.fleet.blobs.keep, draft, sha256):
            raise InputError("The upload differs from the hash that names it.")


@router.post("/releases")
def publish_release(ctx: Ctx, body: Publication) -> releases.ReleaseView:
    with ctx.fleet.write() as work:
        return releases.publish(work, body.manifests, body.targets)


@router.get("/releases")
def list_releases(ctx: Ctx) -> list[releases.ReleaseView]:
    with ctx.fleet.read() as work:
        return releases.list_releases(work)


@router.get("/releases/{name}/{version}")
def show_release(ctx: Ctx, name: str, version: str) -> releases.ReleaseView:
    with ctx.fleet.read() as work:
        return releases.describe(work, releases.find_release(work, name, version))


@router.post("/releases/{name}/{version}/withdraw")
def withdraw_release(ctx: Ctx, name: str, version: str, body: Withdrawal) -> releases.ReleaseView:
    with ctx.fleet.write() as work:
        return withdrawal.withdraw(work, name, version, body.targets)


@router.post("/releases/{name}/{version}/bundle", response_class=FileResponse)
def export_release(ctx: Ctx, name: str, version: str, body: Export) -> FileResponse:
    with ctx.fleet.write() as work:
        contents = bundles.gather(work, name, version, body.select, body.valid_seconds)
    with ExitStack() as stack:
        path = stack.enter_context(ctx.fleet.blobs.draft())
        with path.open("wb") as file:
            write_bundle(file, contents.index, contents.letters, contents.objects)
        return FileResponse(
            path,
            media_type="application/zip",
            headers={"Edgefleet-Devices": str(len(contents.letters))},
            background=BackgroundTask(stack.pop_all().close),
        )
