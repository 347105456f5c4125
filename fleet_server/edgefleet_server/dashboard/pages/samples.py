"""The grid on which samples are reviewed, and the page that shows and steers their capture."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Response

from edgefleet_common.errors import InputError
from edgefleet_ota.manifest import AGENT
from edgefleet_ota.settings.capture import RANDOM, RULES, Capture
from edgefleet_server.api import capture, samples
from edgefleet_server.api.common import SAMPLES, Body, Ctx, Word
from edgefleet_server.dashboard import paging
from edgefleet_server.dashboard.formatting import counted
from edgefleet_server.dashboard.forms import Done, checked
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.dashboard.sample_tiles import as_seen, tile_of
from edgefleet_server.devices import labels
from edgefleet_server.domain.layers import Scope
from edgefleet_server.fleet import Work
from edgefleet_server.governance import audit
from edgefleet_server.queries import capture_views, release_search
from edgefleet_server.samples import classes, keeping, search
from edgefleet_server.store.columns import LAST_ID
from edgefleet_targets.tasks.anomaly import VERDICTS

router = APIRouter()

TILES, MAX_SITES, MAX_CLASSES = 48, 200, 2000


class Verdict(Body):
    verdict: Literal["confirm", "other", "choose", "label", "reject", "undo"]
    label: list[dict[str, Any]] | None = None
    choice: int = 0  # Among the classes that a classifier listed.


class Whom(Body):
    device: str | None = None
    group: str | None = None
    select: str = ""


class Rules(Whom):
    flagged: bool = False
    disagree: bool = False
    uncertain: bool = False
    novel: bool = False
    random: bool = False
    share: float | None = None  # Of inputs, in per cent.
    limit: int = Capture().limit


@router.get("/samples")
def review_samples(
    ctx: Ctx,
    wanted: Annotated[samples.Wanted, Depends()],
    model: Word | None = None,
    page: Annotated[int | None, Query(ge=0, le=LAST_ID)] = None,
) -> Response:
    """`page` is a sample's number, so that labelling some does not shift the rest past a page."""
    if not ctx.caller.samples:
        return show_capture(ctx, model)
    with ctx.fleet.read() as work:
        models, model = _models(work, model)
        found = search.page(work, model, wanted.older_than(page), 0, TILES + 1)
        response = render(
            ctx.request,
            "samples",
            work,
            models=models,
            model=model,
            total=search.count(work, model, wanted),
            tiles=[tile_of(work, it) for it in found[:TILES]],
            older=found[TILES - 1].number if len(found) > TILES else None,
            sites=search.sites(work, model, MAX_SITES + 1),
            most_sites=MAX_SITES,
            rules=RULES,
            versions=[it.version for it in release_search.newest_first(work, model).first(200)],
            classes=classes.of_model(work, model)[:MAX_CLASSES],
        )
    if found:
        audit.record_hourly(ctx.fleet, ctx.caller.name, "view_samples", model)
    return response


@router.get("/samples/{model}/{sample}", dependencies=SAMPLES)
def open_sample(ctx: Ctx, model: Word, sample: str, response: Response) -> dict[str, Any]:
    """What the editor starts from."""
    view = samples.show_sample(ctx, model, sample, response)
    with ctx.fleet.read() as work:
        tile = tile_of(work, view)
    return view.model_dump() | {"kind": tile.labelling.kind, "said": tile.said}


@router.post("/samples/{model}/{sample}", dependencies=SAMPLES)
def judge_sample(ctx: Ctx, model: Word, sample: str, body: Verdict) -> dict[str, str]:
    """Labels a sample, and returns its tile as it is now."""
    with ctx.fleet.read() as work:
        tile = tile_of(work, view := search.views(work, [search.find(work, model, sample)])[0])
    label = body.label if body.verdict == "label" else None
    if body.verdict == "confirm":
        label = as_seen(tile.said) if view.label is None else view.label
    elif body.verdict == "other":
        if view.other is None:
            raise InputError("Only one release answered for this sample.")
        label = as_seen(tile.other)
    elif body.verdict == "choose":
        if tile.labelling.kind != "class" or not 0 <= body.choice < len(view.predictions):
            raise InputError("The model listed no such choice for this sample.")
        label = [view.predictions[body.choice]]
    elif label == [] and view.task == "anomaly":
        label = [{"label": VERDICTS[0]}]
    elif label == [] and any("values" in it for it in view.predictions):
        raise InputError("This model always gives values. Confirm them, or reject the sample.")
    label = label and [it | {"score": 1.0} for it in label]
    new = checked(samples.NewLabel, id=sample, label=label, rejected=body.verdict == "reject")
    (view,) = samples.label_samples(ctx, model, samples.NewLabels(labels=[new]))
    page = render(ctx.request, "sample_tile", tile=tile._replace(sample=view))
    return {"tile": bytes(page.body).decode()}


@router.get("/samples/capture")
def show_capture(ctx: Ctx, model: Word | None = None, page: paging.PageNumber = 1) -> Response:
    with ctx.fleet.read() as work:
        models, model = _models(work, model)
        listing = paging.of_list(
            capture_views.concerned(work, model, Scope()) if model else [], page
        )
        return render(
            ctx.request,
            "capture",
            work,
            models=models,
            model=model,
            listing=listing,
            captures=capture_views.of_model(work, model, listing.items),
            groups=labels.group_names(work),
            used=keeping.used_bytes(work),
            settings=ctx.settings,
        )


@router.post("/capture/{model}/start", dependencies=SAMPLES)
def start_capture(ctx: Ctx, model: Word, form: Rules) -> Done:
    if not (rules := dict.fromkeys(it for it in RULES if getattr(form, it))):
        raise InputError("Choose at least one rule.")
    if form.random and form.share is not None:
        if not 0 <= form.share <= 100:
            raise InputError("The random share is from 0 to 100 per cent.")
        rules[RANDOM] = form.share / 100
    body = checked(capture.Start, rules=rules, limit=form.limit, **_scope(form))
    done = capture.start_capture(ctx, model, body)
    closed = f" Not sharing: {len(done.not_sharing):,}." * bool(done.not_sharing)
    return Done(message=f"Capture starts on {counted(done.devices, 'device')}.{closed}")


@router.post("/capture/{model}/stop")
def stop_capture(ctx: Ctx, model: Word, form: Whom) -> Done:
    done = capture.stop_capture(ctx, model, checked(capture.Stop, **_scope(form)))
    held = f" Held by their own file: {len(done.holding):,}." * bool(done.holding)
    return Done(message=f"Capture stops on {counted(done.devices, 'device')}.{held}")


def _scope(form: Whom) -> dict[str, Any]:
    return {"device": form.device, "group": form.group, "select": labels.typed_pairs(form.select)}


def _models(work: Work, chosen: str | None) -> tuple[list[str], str]:
    """Lists the models, and chooses one: by default, that of the newest sample."""
    names = {*release_search.model_names(work)} - {AGENT}
    chosen = chosen or search.latest_model(work) or min(names, default="")
    return sorted({*names, chosen} - {""}), chosen
