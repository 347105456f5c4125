"""Routes for comparing releases."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Path
from fastapi.responses import StreamingResponse

from edgefleet_common.errors import InputError
from edgefleet_common.units import parse_pairs
from edgefleet_ota.comparison import Comparison
from edgefleet_ota.comparison.sites import FieldScores
from edgefleet_ota.formats import BLOCK_BYTES
from edgefleet_server.api.common import DIGEST_PATTERN, Ctx, Select, Word
from edgefleet_server.domain.plan import Plan
from edgefleet_server.errors import DamagedError, DeniedError, UnknownError
from edgefleet_server.queries import rollout_views
from edgefleet_server.registry import comparisons, tasks
from edgefleet_server.registry.comparisons import ComparisonView
from edgefleet_server.rollouts import site_evidence
from edgefleet_server.rollouts.survey import replaced_versions

router = APIRouter(tags=["releases"])


@router.get("/releases/{name}/{version}/comparisons/{old}")
def compare_releases(ctx: Ctx, name: Word, version: Word, old: Word) -> ComparisonView:
    """Compares two releases, as the builder did or else by their manifests and recorded answers."""
    with ctx.fleet.read() as work:
        return rollout_views.comparison(work, name, old, version)


@router.put("/releases/{name}/{version}/comparisons/{old}")
def keep_comparison(
    ctx: Ctx, name: Word, version: Word, old: Word, body: ComparisonView
) -> ComparisonView:
    """Stores what the builder found by running both releases on the user's data."""
    try:
        given = body.model_dump(exclude={"sites", "field_digest"})
        found = msgspec.convert(given | {"old": old, "new": version}, Comparison)
    except msgspec.ValidationError as error:
        raise InputError(f"That is not a comparison: {error}.") from error
    with ctx.write() as work:
        comparisons.keep(work, name, found)
    return comparisons.view(found)


@router.put("/releases/{name}/{version}/comparisons/{old}/sites")
def keep_site_scores(
    ctx: Ctx, name: Word, version: Word, old: Word, body: dict[str, Any]
) -> ComparisonView:
    """Stores what `edgefleet.compare_sites` found on the samples from the field."""
    try:
        found = msgspec.convert(body, FieldScores)
    except msgspec.ValidationError as error:
        raise InputError(f"Those are not the scores of sites: {error}.") from error
    with ctx.write() as work:
        comparisons.keep_field(work, name, old, version, found)
        site_evidence.hold_where_worse(work, name, comparisons.compare(work, name, old, version))
    return compare_releases(ctx, name, version, old)


@router.get("/releases/{name}/{version}/replaces")
def list_replaced(
    ctx: Ctx, name: Word, version: Word, select: Select = None, group: str | None = None
) -> list[str]:
    """Lists the versions that a release would be compared with. It need not be published yet."""
    with ctx.fleet.read() as work:
        plan = Plan(select=parse_pairs(select or []), group=group)
        return replaced_versions(work, name, version, plan)


@router.get("/models/{model}/task")
def show_task(ctx: Ctx, model: Word) -> tasks.TaskView:
    """Says what the newest release's answers mean, and so what a label of a sample holds."""
    with ctx.fleet.read() as work:
        return tasks.newest(work, model)


@router.get("/files/{sha256}", response_class=StreamingResponse)
def download_file(
    ctx: Ctx, sha256: Annotated[str, Path(pattern=DIGEST_PATTERN)]
) -> StreamingResponse:
    """Downloads a file, so that an operator's builder can run the release that it replaces."""
    if not ctx.caller.may_act_as("operator"):
        raise DeniedError(f"{ctx.caller.name} is a viewer, and may not download a model.")
    if (size := (blobs := ctx.fleet.blobs).size(sha256)) is None:
        raise UnknownError("The server holds no such file.")
    blobs.fetch(sha256)
    if not blobs.is_intact_here(sha256):  # Once the reply has begun, it could only be cut off.
        raise DamagedError(f"The server's copy of {sha256[:12]} is damaged. Publish it again.")

    def blocks() -> Iterator[bytes]:
        with blobs.open(sha256) as file:
            while block := file.read(BLOCK_BYTES):
                yield block

    headers = {"Content-Length": str(size)}
    return StreamingResponse(blocks(), headers=headers, media_type="application/octet-stream")
