"""Planning a rollout, and seeing what it would do before it starts. The plan lives in the URL."""

from collections import Counter
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Request, Response

from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_common.units import parse_bytes, parse_gate, parse_seconds, parse_threshold
from edgefleet_server.api import rollouts
from edgefleet_server.api.common import Ctx, Page, explain
from edgefleet_server.dashboard import paging
from edgefleet_server.dashboard.forms import Done, checked
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.devices import labels
from edgefleet_server.devices.labels import typed_pairs
from edgefleet_server.domain.plan import Thresholds
from edgefleet_server.errors import DeniedError
from edgefleet_server.queries import release_search
from edgefleet_server.registry.comparisons import CheckView
from edgefleet_server.rollouts import preview
from edgefleet_server.rollouts.survey import check_plan

MAX_REASONS = 20
# For each gate: its name, and what its threshold bounds.
GATES = {
    "installs": ("Failed installs", "Share of devices"),
    "silence": ("Gone silent", "Share of devices, after the switch"),
    "errors": ("Errors", "Rise in the error rate"),
    "latency": ("Latency", "Times the old release's"),
    "memory": ("Memory", "Times the old release's"),
    "predictions": ("Predictions", "Share that one class may gain"),
    "confidence": ("Confidence", "Fall in the mean"),
    "detections": ("Detections", "Times more or fewer in a frame"),
    "counts": ("Counts", "Times fewer at lines and zones"),
    "endings": ("Endings", "Rise in a generator's answers that are cut off"),
    "accuracy": ("Accuracy", "Fall, on posted labels"),
}
_PLAIN = (
    "group",
    "min_samples",
    "min_labels",
    "accept_changes",
    "accept_size",
    "approve",
    "roll_back",
    "max_downloads",
    "timezone",
    "as_previewed",
)


def _operator(ctx: Ctx) -> None:
    if not ctx.caller.may_act_as("operator"):
        raise DeniedError(f"{ctx.caller.name} is a viewer, and may not start a rollout.")


router = APIRouter(dependencies=[Depends(_operator)])


@router.get("/rollouts/new")
def plan_rollout(ctx: Ctx) -> Response:
    return _form(ctx)


@router.get("/rollouts/preview")
def preview_rollout(
    ctx: Ctx, page: paging.PageNumber = 1, edgefleet_live: Annotated[bool, Header()] = False
) -> Response:
    """Shows the preview at once. The page then asks for its figures, which need the deltas."""
    try:
        check_plan((body := _request(ctx.request)).plan())
    except EdgefleetError as error:
        return _form(ctx, error)
    values: dict[str, Any] = {"body": body, "plan": body.plan(), "forecast": None, "problem": None}
    try:
        if edgefleet_live:
            forecast = rollouts.preview_rollout(ctx, body)
            values |= _digest(forecast, page) | {"objections": _objections(forecast, body)}
    except EdgefleetError as error:
        values["problem"] = str(error)
    return render(ctx.request, "preview", **values)


@router.post("/rollouts")
def start_rollout(ctx: Ctx) -> Done:
    started = rollouts.start_rollout(ctx, _request(ctx.request), Page(Response(), limit=0))
    return Done(message="The rollout has started.", go=f"/rollouts/{started.id}")


def _form(ctx: Ctx, error: Exception | None = None) -> Response:
    status, _, problem = explain(error) if error else (200, "", "")
    with ctx.fleet.read() as work:
        return render(
            ctx.request,
            "new_rollout",
            work,
            status,
            problem=problem,
            releases=release_search.installable(work),
            groups=labels.group_names(work),
            usual=rollouts.RolloutRequest(model="", version=""),
            gates=GATES,
            thresholds=Thresholds().in_words(),
        )


def _request(request: Request) -> rollouts.RolloutRequest:
    """Reads the form into a request. A field that is left empty keeps its default."""
    typed = {name: it.strip() for name, it in request.query_params.items() if it.strip()}
    model, _, version = typed.get("release", "").partition(":")
    if not version:
        raise InputError("Choose a release.")
    fields: dict[str, Any] = {name: typed[name] for name in _PLAIN if name in typed}
    limits: dict[str, Any] = {}
    for name, into, key, parse in (
        ("select", fields, "select", typed_pairs),
        ("waves", fields, "waves", lambda text: [it.strip() for it in text.split(",")]),
        ("windows", fields, "windows", lambda text: text.split(";")),
        ("soak", fields, "soak_seconds", parse_seconds),
        ("min_agreement", fields, "min_agreement", parse_threshold),
        ("max_latency", limits, "latency_ms", lambda text: text.removesuffix("ms").strip()),
        ("max_memory", limits, "memory_bytes", parse_bytes),
        ("stop_then_start", limits, "stop_then_start", str),
        ("trial", limits, "trial_seconds", parse_seconds),
    ):
        if name in typed:
            into[key] = parse(typed[name])
    gates = {name: parse_gate(name, typed[name]) for name in GATES if name in typed}
    return checked(
        rollouts.RolloutRequest, model=model, version=version, gates=gates, limits=limits, **fields
    )


def _objections(forecast: preview.Preview, body: rollouts.RolloutRequest) -> list[CheckView]:
    """Returns the failed checks that the plan does not accept, each once, and a new size last."""
    checks = (check for it in forecast.comparisons for check in it.checks)
    failed = {it.sentence: it for it in checks if it.outcome == "fail"}
    left = (it for it in failed.values() if not (body.accept_size and it.subject == "size"))
    return sorted(left, key=lambda it: it.subject == "size")


def _digest(forecast: preview.Preview, page: int) -> dict[str, Any]:
    recipients = [it for it in forecast.devices if it.target]
    left_out: dict[str, list[str]] = {}
    for it in forecast.devices:
        if not it.target:
            left_out.setdefault(it.reason, []).append(it.name)
    sent: Counter[tuple[str | None, str | None]] = Counter()
    for it in recipients:
        sent[it.target, it.precision] += it.bytes
    return {
        "forecast": forecast,
        "artifacts": Counter((it.target, it.precision) for it in recipients),
        "sent": sent,
        "waves": sorted(Counter(it.wave or 0 for it in recipients).items()),
        "left_out": sorted(left_out.items(), key=lambda it: -len(it[1]))[:MAX_REASONS],
        "listing": paging.of_list(sorted(recipients, key=lambda it: it.wave or 0), page),
    }
