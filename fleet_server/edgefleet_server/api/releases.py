"""Routes for files, releases and offline bundles."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Annotated

from fastapi import APIRouter, Path, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_ota.assignment import Limits
from edgefleet_ota.formats import BLOCK_BYTES
from edgefleet_ota.manifest import MAX_FILE_BYTES
from edgefleet_server.api.common import ADMIN, DIGEST_PATTERN, YEAR_SECONDS, Body, Ctx, Paged
from edgefleet_server.api.rollouts import ACCEPTING, ACCEPTING_SIZE, LimitsRequest
from edgefleet_server.devices import labels
from edgefleet_server.domain.plan import Plan
from edgefleet_server.fleet import Work
from edgefleet_server.operations import bundles, withdrawal
from edgefleet_server.queries import release_search, timing_views
from edgefleet_server.registry import collection, file_cleanup, releases, restrictions
from edgefleet_server.rollouts import sweeps

router = APIRouter(tags=["releases"])

Sha256 = Annotated[str, Path(pattern=DIGEST_PATTERN)]
_SIGNED = "The next targets metadata, where the release key is kept off the server."


class Restriction(Body):
    restriction: dict[str, Annotated[list[str], Field(min_length=1, max_length=1000)]] = Field(
        default={}, description="For each key, the values that an operator's label may have."
    )


class RestrictedModel(BaseModel):
    name: str
    restriction: dict[str, list[str]]


class Publication(Restriction):
    manifests: list[Annotated[str, Field(pattern=DIGEST_PATTERN)]] = Field(
        min_length=1, max_length=releases.MAX_ARTIFACTS + 1
    )
    report: str | None = Field(
        default=None, pattern=DIGEST_PATTERN, description="The hash of the build's report.json."
    )
    targets: str | None = Field(default=None, description=_SIGNED)


class Withdrawal(Body):
    targets: str | None = Field(default=None, description=_SIGNED)


class Export(Body):
    select: dict[str, str] = Field(default={})
    group: str | None = None
    valid_seconds: float = Field(default=90 * 86_400, gt=0, le=2 * YEAR_SECONDS)
    min_agreement: float | None = Field(default=None, ge=0, le=1)
    accept_changes: bool = Field(default=False, description=ACCEPTING)
    unencrypted: bool = Field(default=False, description="For agents of 0.1.0.")
    accept_size: bool = Field(default=False, description=ACCEPTING_SIZE)
    limits: LimitsRequest = LimitsRequest()


class Collection(Body):
    older_than_seconds: float = Field(default=30 * 86_400, ge=0, le=100 * YEAR_SECONDS)
    dry_run: bool = False


@router.head("/files/{sha256}", response_class=Response)
def has_file(ctx: Ctx, sha256: Sha256) -> Response:
    """Answers 200 if the server holds the file undamaged, and then keeps it for a day.

    A damaged file gets 404, so that the upload which follows repairs it.
    """
    if ctx.caller.may_act_as("operator"):
        file_cleanup.note_offer(ctx.fleet, sha256)
    return Response(status_code=200 if ctx.fleet.blobs.is_intact(sha256) else 404)


@router.put("/files/{sha256}", status_code=204)
async def upload_file(ctx: Ctx, sha256: Sha256, request: Request) -> None:
    with ctx.fleet.blobs.draft() as draft:
        with ctx.fleet.blobs.writing(draft) as file:
            size = 0
            async for piece in request.stream():
                if (size := size + len(piece)) > MAX_FILE_BYTES:
                    raise TooLargeError(f"A file has at most {MAX_FILE_BYTES >> 30} GiB.")
                file.write(piece)
        await run_in_threadpool(file_cleanup.note_offer, ctx.fleet, sha256)
        if not await run_in_threadpool(ctx.fleet.blobs.keep, draft, sha256):
            raise InputError("The upload differs from the hash that names it.")


@router.post("/releases")
def publish_release(ctx: Ctx, body: Publication) -> releases.ReleaseView:
    with file_cleanup.no_sweep(ctx.fleet), ctx.write() as work:
        release = releases.publish(work, body.manifests, body.targets)
        if body.report:
            releases.keep_figures(work, release, body.report)
        if body.restriction:
            restrictions.impose(work, release.name, _checked(body))
        if release.published != work.now:  # It may have gained an artifact that suits more devices.
            sweeps.begin(work, release.name)
        work.subject = f"{release.name}:{release.version}"
        return releases.describe(work, release)


@router.get("/releases")
def list_releases(ctx: Ctx, page: Paged) -> list[releases.ReleaseView]:
    with ctx.fleet.read() as work:
        return [releases.describe(work, it) for it in page.rows(release_search.by_name(work))]


@router.post("/collections", dependencies=ADMIN)
def collect_releases(ctx: Ctx, body: Collection) -> collection.Collected:
    with ctx.fleet.read() as before:
        unused = collection.unused(before, body.older_than_seconds)
        if body.dry_run:
            return collection.describe(before, unused)
        with ctx.write(body) as work:
            gone = collection.collect(work, unused)
        done = collection.describe(before, gone)
    file_cleanup.sweep_files(ctx.fleet)
    return done


@router.put("/models/{name}/restriction", dependencies=ADMIN)
def restrict_model(ctx: Ctx, name: str, body: Restriction) -> RestrictedModel:
    """Restricts every version of a model, later ones too.

    An empty restriction lifts it. Devices keep what they have.
    """
    with ctx.write(body) as work:
        _restrict(work, name, body)
        return RestrictedModel(name=name, restriction=body.restriction)


@router.put("/releases/{name}/{version}/restriction", dependencies=ADMIN)
def restrict_release(ctx: Ctx, name: str, version: str, body: Restriction) -> releases.ReleaseView:
    """Restricts the release's model, in every version."""
    with ctx.write(body) as work:
        release = releases.find_release(work, name, version)
        _restrict(work, name, body)
        return releases.describe(work, release)


@router.get("/releases/{name}/{version}")
def show_release(ctx: Ctx, name: str, version: str) -> releases.ReleaseView:
    with ctx.fleet.read() as work:
        return releases.describe(work, releases.find_release(work, name, version))


@router.get("/releases/{name}/{version}/timings")
def show_timings(ctx: Ctx, name: str, version: str) -> list[timing_views.HardwareTimingView]:
    """How fast each artifact was on each kind of hardware, and which one that kind gets."""
    with ctx.fleet.read() as work:
        releases.find_release(work, name, version)
        return timing_views.of_release(work, name, version)


@router.post("/releases/{name}/{version}/withdraw")
def withdraw_release(ctx: Ctx, name: str, version: str, body: Withdrawal) -> releases.ReleaseView:
    with ctx.write() as work:
        return withdrawal.withdraw(work, name, version, body.targets)


@router.post("/releases/{name}/{version}/bundle", response_class=StreamingResponse)
def export_release(ctx: Ctx, name: str, version: str, body: Export) -> StreamingResponse:
    limits = Limits(**body.limits.model_dump())
    plan = Plan(
        select=body.select,
        group=body.group,
        min_samples=0,  # Whoever brings a bundle does not stay to wait for traffic.
        min_agreement=body.min_agreement,
        accept_changes=body.accept_changes,
        accept_size=body.accept_size,
        limits=limits,
    )
    seconds, encrypted = body.valid_seconds, not body.unencrypted
    contents = bundles.pack(
        ctx.fleet, ctx.write(body), name, version, plan, seconds, encrypted=encrypted
    )
    with ExitStack() as stack:
        sent = stack.enter_context(contents.as_file(ctx.fleet.folder, encrypted=encrypted))
        headers = {
            "Content-Length": str(sent.seek(0, os.SEEK_END)),
            "Edgefleet-Devices": str(len(contents.per_device)),
            "Edgefleet-Held": str(contents.held),
        }
        sent.seek(0)
        return StreamingResponse(
            _blocks(sent, stack.pop_all()), media_type="application/octet-stream", headers=headers
        )


def _blocks(file: IO[bytes], closing: ExitStack) -> Iterator[bytes]:
    with closing:
        while block := file.read(BLOCK_BYTES):
            yield block


def _restrict(work: Work, model: str, body: Restriction) -> None:
    restrictions.change(work, model, _checked(body))
    sweeps.begin(work, model)  # Devices that were passed over may be allowed now.


def _checked(body: Restriction) -> dict[str, tuple[str, ...]]:
    for key, values in body.restriction.items():
        for value in values:
            labels.checked({key: value})
    return {key: tuple(values) for key, values in body.restriction.items()}
