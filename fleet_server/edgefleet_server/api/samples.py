"""Routes for samples from the field. All need the permission for samples."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Response
from pydantic import BaseModel, Field

from edgefleet_common.errors import InputError
from edgefleet_ota.samples import MAX_PREDICTIONS
from edgefleet_server.api.cameras import Moment
from edgefleet_server.api.common import PAGE_ITEMS, SAMPLES, Body, Call, Ctx, Paged, Word
from edgefleet_server.devices import inventory
from edgefleet_server.governance import audit
from edgefleet_server.samples import classes, contents, erasing, labels, previews, search
from edgefleet_server.samples.contents import Found
from edgefleet_server.samples.search import SampleFilter, SampleView, Split, State
from edgefleet_server.store.columns import LAST_ID

router = APIRouter(tags=["samples"], dependencies=SAMPLES)

Score = Annotated[float | None, Query(allow_inf_nan=False)]
ERASED_AT_ONCE = 2000
_INERT = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; sandbox",
}


@dataclass(frozen=True)
class Wanted(SampleFilter):
    class_name: Annotated[str | None, Query(alias="class")] = None
    state: State | None = None
    split: Split | None = None
    min_score: Score = None
    max_score: Score = None
    since: Moment = None
    until: Moment = None
    before: Annotated[int | None, Query(ge=0, le=LAST_ID)] = None
    ids: Annotated[str | None, Query(max_length=4000, description="Joined by commas.")] = None


class NewLabel(Body):
    id: str = Field(max_length=64)
    label: list[dict[str, Any]] | None = Field(
        default=None,
        max_length=MAX_PREDICTIONS,
        description="Items such as {label, box}. Empty for nothing there; null takes it back.",
    )
    rejected: bool = Field(default=False, description="The sample is of no use.")


class NewLabels(Body):
    labels: list[NewLabel] = Field(min_length=1, max_length=PAGE_ITEMS // 5)
    tool: str = Field(default="", max_length=64, description="Where imported labels were made.")


class SampleText(BaseModel):
    text: str


class Deletion(Body):
    """Which samples: by id, by device, by state, or all of a model."""

    model: Word | None = None
    ids: list[str] | None = Field(default=None, max_length=ERASED_AT_ONCE)
    device: str | None = Field(default=None, min_length=1)
    state: State | None = None
    everything: bool = False
    dry_run: bool = False


class Deleted(BaseModel):
    samples: int = Field(description="How many matched.")
    labelled: int
    left: int = Field(description="A request erases up to 2,000. Repeat it until none is left.")


@router.post("/sample-deletions")
def delete_samples(ctx: Ctx, body: Deletion) -> Deleted:
    """Erases samples for good. The server does not take them again."""
    model, ids = body.model, body.ids
    if not (body.device or (model and (ids is not None or body.state or body.everything))):
        raise InputError("Name a device, or a model with ids, a state or `everything`.")
    with ctx.fleet.read() as work:
        device = inventory.find_even_if_revoked(work, body.device) if body.device else None
        device_id = device.id if device else None
        chosen = search.conditions(work, model, SampleFilter(device_id, state=body.state), ids)
        total, labelled = erasing.count(work, chosen)
        for it in ids if ids and model and total < len(set(ids)) else ():
            search.find(work, model or "", it)
    if body.dry_run:
        return Deleted(samples=total, labelled=labelled, left=total)
    if count := min(total, ERASED_AT_ONCE):  # First, so that an erasure cut short is in the log.
        said = [f"{count:,}", body.state, "samples" if count > 1 else "sample"]
        said += [model and f"of {model}", f"from {device.name}" if device else None]
        subject = " ".join(filter(None, said)) + (f": {' '.join(ids)}" if ids else "")
        with ctx.fleet.write() as work:
            audit.record(work, ctx.caller.name, "delete_samples", subject, device_id)
    erasing.erase(ctx.fleet, chosen, ERASED_AT_ONCE)
    if ids is None and not body.state and total <= ERASED_AT_ONCE:
        ctx.fleet.sample_files.drop_partial(device=device_id, model=model)
        erasing.drop_strays(ctx.fleet)
    return Deleted(samples=total, labelled=labelled, left=total - count)


@router.get("/models/{model}/samples")
def list_samples(
    ctx: Ctx,
    model: Word,
    page: Paged,
    wanted: Annotated[Wanted, Depends()],
    export: Annotated[bool, Query(description="Puts an export in the audit log.")] = False,
) -> list[SampleView]:
    """Lists samples, the last to arrive first."""
    with ctx.fleet.read() as work:
        total = search.count(work, model, wanted)
        found = search.page(work, model, wanted, page.offset, page.limit)
    page.response.headers.update({"X-Total-Count": str(total), **_INERT})
    if export:
        chosen = " ".join(f"{key}={it}" for key, it in vars(wanted).items() if it is not None)
        with ctx.fleet.write() as work:
            audit.record(work, ctx.caller.name, "export_samples", f"{model} {total} {chosen}")
    elif found:
        audit.record_hourly(ctx.fleet, ctx.caller.name, "view_samples", model)
    return found


@router.get("/models/{model}/samples/{sample}")
def show_sample(ctx: Ctx, model: Word, sample: str, response: Response) -> SampleView:
    response.headers.update(_INERT)
    _find(ctx, model, sample, "view_samples")
    with ctx.fleet.read() as work:
        return search.views(work, [search.find(work, model, sample)])[0]


@router.get("/models/{model}/samples/{sample}/file", response_class=Response)
def download_sample(ctx: Ctx, model: Word, sample: str) -> Response:
    """The input, as the device sent it."""
    row, content = _find(ctx, model, sample, "download_samples")
    saved = {"Content-Disposition": f'attachment; filename="{row.id}{content.suffix}"'}
    data = search.read_file(ctx.fleet, row.file)
    return Response(data, headers=_INERT | saved, media_type="application/octet-stream")


@router.get("/models/{model}/samples/{sample}/picture", response_class=Response)
def show_picture(ctx: Ctx, model: Word, sample: str, large: bool = False) -> Response:
    """An upright JPEG: the thumbnail, or one of up to 1600 pixels."""
    row, content = _find(ctx, model, sample, "view_samples")
    if content.width is None:
        raise InputError("That sample is not a picture. Download its file.")
    data = search.read_file(ctx.fleet, row.file if large else row.thumbnail)
    data = previews.large_picture(data) if large else data
    return Response(data, headers=_INERT, media_type="image/jpeg")


@router.get("/models/{model}/samples/{sample}/text")
def show_text(ctx: Ctx, model: Word, sample: str, response: Response) -> SampleText:
    """A text, a row or the start of arrays, in up to 20,000 characters."""
    response.headers.update(_INERT)
    row, content = _find(ctx, model, sample, "view_samples")
    data = search.read_file(ctx.fleet, row.file)
    return SampleText(text=previews.as_text(data, content.input_kind, content.suffix, 20_000))


@router.get("/models/{model}/samples/{sample}/sound", response_class=Response)
def play_sound(ctx: Ctx, model: Word, sample: str) -> Response:
    """A sound, for a browser's player. That asks for a range of bytes in order to seek."""
    row, content = _find(ctx, model, sample, "view_samples")
    if (kind := previews.SOUND_TYPES.get(content.suffix)) is None:
        raise InputError("That sample is not a sound. Download its file.")
    data, headers = search.read_file(ctx.fleet, row.file), _INERT | {"Accept-Ranges": "bytes"}
    asked = re.fullmatch(r"bytes=(\d{1,9})-(\d{0,9})", ctx.request.headers.get("range", ""))
    if not asked or not (part := range(len(data))[int(asked[1]) : int(asked[2] or len(data)) + 1]):
        return Response(data, headers=headers, media_type=kind)
    headers["Content-Range"] = f"bytes {part[0]}-{part[-1]}/{len(data)}"
    return Response(data[part.start : part.stop], 206, headers, kind)


@router.post("/models/{model}/samples/labels")
def label_samples(ctx: Ctx, model: Word, body: NewLabels) -> list[SampleView]:
    """Sets labels: all of them, or none."""
    giver = labels.Giver(labels.IMPORT if body.tool else labels.USER, ctx.caller.name, body.tool)
    with ctx.fleet.read() as work:
        known = classes.of_model(work, model)
    with ctx.fleet.write() as work:
        found = [search.find(work, model, it.id) for it in body.labels]
        for (row, content), it in zip(found, body.labels, strict=True):
            if it.rejected and it.label is not None:
                raise InputError(f"Give the sample {it.id} a label, or reject it, but not both.")
            try:
                label = None if it.label is None else labels.parse_label(it.label, content, known)
            except InputError as error:
                raise InputError(f"Sample {it.id}: {error}") from error
            labels.give(work, row, content, label, giver, rejected=it.rejected)
            contents.save(work, row, content)
        subject = f"{model} {body.tool}".strip()
        if not audit.is_recent(work, ctx.caller.name, "label_samples", subject):
            audit.record(work, ctx.caller.name, "label_samples", subject)
        return search.views(work, found)


def _find(ctx: Call, model: str, sample: str, action: str) -> Found:
    with ctx.fleet.read() as work:
        found = search.find(work, model, sample)
    audit.record_hourly(ctx.fleet, ctx.caller.name, action, model)
    return found
