"""The list of rollouts, and one rollout with its evidence."""

from functools import partial
from typing import Literal

from fastapi import APIRouter, Response

from edgefleet_server.api.common import Ctx, RowId
from edgefleet_server.dashboard import formatting, paging, traffic
from edgefleet_server.dashboard.charts import Chart
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.devices.timings import timed_targets
from edgefleet_server.domain.states import OPEN, State, Step
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring import series
from edgefleet_server.monitoring.series import Frame
from edgefleet_server.queries import counts, device_search, rollout_search, rollout_views
from edgefleet_server.registry import comparisons
from edgefleet_server.registry.releases import artifacts_of, carries_samples, find_release
from edgefleet_server.rollouts import actions
from edgefleet_server.store.tables.rollouts import Rollout

router = APIRouter()

ROWS, MEMBERS, DECISIONS, CAUSES = 15, 25, 30, 10
MARGIN_SECONDS = 600


def _times(factor: float | None) -> str:
    return formatting.MISSING if factor is None else f"{factor:.2f}\N{MULTIPLICATION SIGN}"


# What each gate measures, whether its threshold is a ceiling or a floor, and how its numbers read.
GATES = {
    "installs": ("Failed installs", "at most", formatting.percent),
    "silence": ("Devices gone silent", "up to about", formatting.percent),
    "samples": ("Requests seen", "at least", formatting.number),
    "agreement": ("Agreement with old", "at least", formatting.percent),
    "errors": ("Errors", "up to about", formatting.percent),
    "latency": ("Latency against old", "at most", _times),
    "memory": ("Memory against old", "at most", _times),
    "predictions": ("Shift in predictions", "at most", formatting.percent),
    "confidence": ("Fall in confidence", "at most", formatting.percent),
    "detections": ("Change in detections", "at most", _times),
    "counts": ("Fall in counts", "up to about", _times),
    "endings": ("Rise in answers cut off", "up to about", formatting.percent),
    "accuracy": ("Fall in accuracy", "at most", formatting.percent),
}


@router.get("/rollouts")
def list_rollouts(
    ctx: Ctx, state: State | Literal[""] = "", model: str = "", page: paging.PageNumber = 1
) -> Response:
    with ctx.fleet.read() as work:
        listing = paging.of_results(rollout_search.matching(work, model, state or None), page, ROWS)
        return render(
            ctx.request,
            "rollouts",
            work,
            listing=listing,
            rows=counts.progress_of(work, listing.items),
            models=rollout_search.model_names(work),
            states=[it.value for it in State],
        )


@router.get("/rollouts/{rollout_id}")
def show_rollout(
    ctx: Ctx,
    rollout_id: RowId,
    step: Step | Literal[""] = "",
    target: str = "",
    page: paging.PageNumber = 1,
) -> Response:
    with ctx.fleet.read() as work:
        rollout = actions.find_rollout(work, rollout_id)
        decisions = rollout_search.decisions(work, rollout, newest_first=True).first(DECISIONS)
        ended = decisions[0].at if decisions and rollout.state not in OPEN else work.now
        ids = rollout_search.member_ids(work, rollout, step or None)
        listing = paging.of_results(ids, page, MEMBERS)
        artifacts = artifacts_of(work, rollout.model, rollout.version)
        return render(
            ctx.request,
            "rollout",
            work,
            rollout=rollout,
            progress=counts.progress_of(work, [rollout])[0],
            allowed=actions.allowed(rollout),
            gates=GATES,
            serving=rollout_views.serving(work, rollout),
            withdrawn=find_release(work, rollout.model, rollout.version).withdrawn,
            causes=rollout_search.causes_of(work, rollout, CAUSES),
            decisions=decisions,
            targets=sorted(
                {it.target for it in artifacts}
                | timed_targets(work, rollout.model, rollout.version)
            ),
            carries_samples=carries_samples(artifacts),
            comparisons=list(map(comparisons.view, rollout.comparisons)),
            site_tests=rollout_views.site_tests(work, rollout),
            charts=_charts(work, rollout, target, ended),
            listing=listing,
            members=[
                (rollout_search.member(work, rollout, device.id), device)
                for device, _ in device_search.load(work, listing.items)
            ],
            connection_of=device_search.connection_of,
        )


def _charts(work: Work, rollout: Rollout, target: str, ended: float) -> list[Chart]:
    margin = max(MARGIN_SECONDS, (ended - rollout.created) / 4)
    frame = Frame.covering(rollout.created - margin, min(ended + margin, work.now), work.now)
    read = partial(series.fleet_traffic, work, frame, rollout.model, target=target)
    steps = {
        rollout.version: read(version=rollout.version),
        "Other versions": read(except_version=rollout.version),
    }
    return traffic.compared_charts(frame, steps)
