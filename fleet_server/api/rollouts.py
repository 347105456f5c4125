"""Routes for rollouts."""

from typing import Literal

from fastapi import APIRouter
from pydantic import Field

from fleet_server.api.common import YEAR_SECONDS, Body, Ctx, RowId
from fleet_server.rollouts import operations, views
from fleet_server.store.tables import Plan
from ota.assignment import Limits

router = APIRouter(prefix="/rollouts", tags=["rollouts"])

Verb = Literal["pause", "resume", "promote", "abort", "retry", "rollback"]
_LIMITS, _PLAN = Limits(), Plan()


class LimitsRequest(Body):
    latency_ms: float | None = Field(default=None, gt=0)
    memory_bytes: int | None = Field(default=None, gt=0, le=2**50)
    trial_seconds: float = Field(default=_LIMITS.trial_seconds, ge=0, le=YEAR_SECONDS)
    trial_requests: int = Field(default=_LIMITS.trial_requests, ge=0, le=10**9)
    load_seconds: float = Field(default=_LIMITS.load_seconds, gt=0, le=86_400)
    request_seconds: float = Field(default=_LIMITS.request_seconds, gt=0, le=3600)


class RolloutRequest(Body):
    model: str
    version: str
    select: dict[str, str] = Field(default={})
    waves: list[str] = Field(default=list(_PLAN.waves))
    soak_seconds: float = Field(default=_PLAN.soak_seconds, ge=0, le=YEAR_SECONDS)
    min_samples: int = Field(default=_PLAN.min_samples, ge=0, le=10**9)
    limits: LimitsRequest = LimitsRequest()


@router.post("")
def start_rollout(ctx: Ctx, body: RolloutRequest) -> views.RolloutDetail:
    plan = Plan(
        select=body.select,
        waves=tuple(body.waves),
        soak_seconds=body.soak_seconds,
        min_samples=body.min_samples,
        limits=Limits(**body.limits.model_dump()),
    )
    with ctx.fleet.write() as work:
        return views.detail(work, operations.start(work, body.model, body.version, plan))


@router.get("")
def list_rollouts(ctx: Ctx) -> list[views.RolloutView]:
    with ctx.fleet.read() as work:
        return views.list_rollouts(work)


@router.get("/{rollout_id}")
def show_rollout(ctx: Ctx, rollout_id: RowId) -> views.RolloutDetail:
    with ctx.fleet.read() as work:
        return views.detail(work, operations.find_rollout(work, rollout_id))


@router.post("/{rollout_id}/{verb}")
def act_on_rollout(ctx: Ctx, rollout_id: RowId, verb: Verb) -> views.RolloutDetail:
    with ctx.fleet.write() as work:
        operations.VERBS[verb](work, rollout := operations.find_rollout(work, rollout_id))
        return views.detail(work, rollout)
