"""The list of rollouts, and one rollout with its evidence."""

import re
from dataclasses import dataclass
from typing import Literal

from fastapi import APIRouter, Response
from sqlalchemy import ColumnElement
from sqlmodel import col, func, select

from edgefleet_server.api.common import Ctx, RowId
from edgefleet_server.dashboard import census, device_search, figures, paging, traffic
from edgefleet_server.dashboard.charts import Chart
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.domain.states import OPEN, State, Step
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring import series
from edgefleet_server.monitoring.series import Frame
from edgefleet_server.queries import rollout_views
from edgefleet_server.registry import comparisons
from edgefleet_server.registry.releases import artifacts_of, carries_samples
from edgefleet_server.rollouts import actions
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.registry import Release
from edgefleet_server.store.tables.rollouts import Decision, Member, Rollout
from edgefleet_server.store.tables.telemetry import Total

router = APIRouter()

ROWS, MEMBERS, DECISIONS, CAUSES = 15, 25, 30, 10
MARGIN_SECONDS = 600


def _times(factor: float | None) -> str:
    return figures.MISSING if factor is None else f"{factor:.2f}\N{MULTIPLICATION SIGN}"


# What each gate measures, whether its threshold is a ceiling or a floor, and how its numbers read.
GATES = {
    "installs": ("Failed installs", "at most", figures.percent),
    "silence": ("Devices gone silent", "up to about", figures.percent),
    "samples": ("Requests seen", "at least", figures.number),
    "agreement": ("Agreement with old", "at least", figures.percent),
    "errors": ("Errors", "up to about", figures.percent),
    "latency": ("Latency against old", "at most", _times),
    "memory": ("Memory against old", "at most", _times),
    "predictions": ("Shift in predictions", "at most", figures.percent),
    "confidence": ("Fall in confidence", "at most", figures.percent),
    "detections": ("Change in detections", "at most", _times),
    "accuracy": ("Fall in accuracy", "at most", figures.percent),
}


@dataclass
class Cause:
    step: str
    reason: str
    example: str
    devices: int = 0


@router.get("/rollouts")
def list_rollouts(
    ctx: Ctx, state: State | Literal[""] = "", model: str = "", page: paging.PageNumber = 1
) -> Response:
    query = select(Rollout).order_by(col(Rollout.id).desc())
    query = query.where(Rollout.model == model) if model else query
    query = query.where(_is_in(state)) if state else query
    with ctx.fleet.read() as work:
        listing = paging.of_query(work, query, page, ROWS)
        return render(
            ctx.request,
            "rollouts",
            work,
            listing=listing,
            rows=census.progress_of(work, listing.items),
            models=work.db.exec(select(Rollout.model).distinct().order_by(Rollout.model)).all(),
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
        decided = select(Decision).where(Decision.rollout == rollout.id)
        decisions = work.db.exec(decided.order_by(col(Decision.id).desc()).limit(DECISIONS)).all()
        ended = decisions[0].at if decisions and rollout.state not in OPEN else work.now
        ids = select(Member.device).join(Device).where(Member.rollout == rollout.id)
        ids = ids.where(Member.state == str(step)) if step else ids
        listing = paging.of_query(work, ids.order_by(col(Member.wave), Device.name), page, MEMBERS)
        artifacts = artifacts_of(work, rollout.model, rollout.version)
        return render(
            ctx.request,
            "rollout",
            work,
            rollout=rollout,
            progress=census.progress_of(work, [rollout])[0],
            allowed=actions.allowed(rollout),
            gates=GATES,
            serving=rollout_views.serving(work, rollout),
            withdrawn=work.db.get_one(Release, (rollout.model, rollout.version)).withdrawn,
            causes=_causes(work, rollout),
            decisions=decisions,
            targets=[it.target for it in artifacts],
            carries_samples=carries_samples(artifacts),
            comparisons=list(map(comparisons.view, rollout.comparisons)),
            charts=_charts(work, rollout, target, ended),
            listing=listing,
            members=[
                (work.db.get_one(Member, (rollout.id, device.id)), device)
                for device, _ in device_search.load(work, listing.items)
            ],
            connection_of=device_search.connection_of,
        )


def _is_in(state: State) -> ColumnElement[bool]:
    """One that a gate halted and rolled back counts as both."""
    if state != State.HALTED:
        return col(Rollout.state) == state
    verbs = select(Decision.action).where(Decision.rollout == Rollout.id)
    verbs = verbs.where(col(Decision.action).in_(["halt", "resume", "retry"]))
    last = verbs.order_by(col(Decision.id).desc()).limit(1).scalar_subquery()
    return (col(Rollout.state) == state) | (col(Rollout.reverting) & (last == "halt"))


def _charts(work: Work, rollout: Rollout, target: str, ended: float) -> list[Chart]:
    margin = max(MARGIN_SECONDS, (ended - rollout.created) / 4)
    frame = Frame.covering(rollout.created - margin, min(ended + margin, work.now), work.now)
    scope = [Total.model == rollout.model, *([Total.target == target] if target else [])]
    sides = {
        rollout.version: Total.version == rollout.version,
        "Other versions": Total.version != rollout.version,
    }
    steps = {name: series.fleet_traffic(work, frame, it, *scope) for name, it in sides.items()}
    return traffic.compared_charts(frame, steps)


def _causes(work: Work, rollout: Rollout) -> list[Cause]:
    """Reasons that differ only in their numbers are one cause."""
    query = select(Member.state, Member.reason, func.count(), func.min(Member.device))
    query = query.where(
        Member.rollout == rollout.id, col(Member.state).in_([Step.FAILED, Step.SKIPPED])
    )
    causes: dict[tuple[str, str], Cause] = {}
    for step, reason, count, example in work.db.exec(query.group_by(Member.state, Member.reason)):
        key = (step, re.sub(r"\b\d[\d.,]*", "", reason))
        causes.setdefault(key, Cause(step, reason, example)).devices += count
    worst = sorted(causes.values(), key=lambda it: (it.step != Step.FAILED, -it.devices))[:CAUSES]
    for cause in worst:
        cause.example = work.db.get_one(Device, cause.example).name
    return worst
