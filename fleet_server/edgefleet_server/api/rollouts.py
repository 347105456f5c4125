"""Routes for rollouts."""

from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter
from pydantic import Field

from edgefleet_common.errors import InputError
from edgefleet_common.toml import suggestion
from edgefleet_common.units import FACTOR_GATES
from edgefleet_ota.assignment import Limits
from edgefleet_ota.manifest import AGENT
from edgefleet_server.api.common import YEAR_SECONDS, Body, Ctx, Paged, RowId
from edgefleet_server.domain.plan import Plan, Thresholds
from edgefleet_server.domain.states import State
from edgefleet_server.errors import ConflictError
from edgefleet_server.queries import rollout_search, rollout_views
from edgefleet_server.rollouts import actions, preview, progress, starting
from edgefleet_server.rollouts.survey import survey

router = APIRouter(prefix="/rollouts", tags=["rollouts"])

Verb = Literal["pause", "resume", "promote", "abort", "retry", "rollback"]
ACCEPTING = "Lets a release through that would break its callers, or that answers otherwise."
ACCEPTING_SIZE = "Lets it take pictures of another size. Its answers are still compared."
_LIMITS, _PLAN = Limits(), Plan()


class LimitsRequest(Body):
    latency_ms: float | None = Field(default=None, gt=0)
    memory_bytes: int | None = Field(default=None, gt=0, le=2**50)
    trial_seconds: float = Field(default=_LIMITS.trial_seconds, ge=0, le=YEAR_SECONDS)
    trial_requests: int = Field(default=_LIMITS.trial_requests, ge=0, le=10**9)
    load_seconds: float = Field(default=_LIMITS.load_seconds, gt=0, le=86_400)
    request_seconds: float = Field(default=_LIMITS.request_seconds, gt=0, le=3600)
    reconnect_seconds: float = Field(default=_LIMITS.reconnect_seconds, gt=0, le=86_400)
    stop_then_start: bool = Field(default=False, description="Where both releases do not fit.")


class RolloutRequest(Body):
    model: str
    version: str
    select: dict[str, str] = Field(default={})
    group: str | None = None
    waves: list[str] = Field(default=list(_PLAN.waves))
    soak_seconds: float = Field(default=_PLAN.soak_seconds, ge=0, le=YEAR_SECONDS)
    min_samples: int = Field(default=_PLAN.min_samples, ge=0, le=10**9)
    min_labels: int = Field(default=0, ge=0, le=10**9)
    min_agreement: float | None = Field(
        default=None, ge=0, le=1, description="Every wave shadows, to this floor."
    )
    accept_changes: bool = Field(default=False, description=ACCEPTING)
    accept_size: bool = Field(default=False, description=ACCEPTING_SIZE)
    gates: dict[str, Annotated[float, Field(ge=0, le=1000)] | None] = Field(
        default={}, description="Thresholds by gate. Null turns one off."
    )
    approve: bool = False
    roll_back: bool = True
    max_downloads: int | None = Field(default=None, ge=1, le=10**9)
    windows: list[str] = Field(default=[], max_length=32)
    timezone: str = Field(default=_PLAN.timezone, max_length=64)
    limits: LimitsRequest = LimitsRequest()
    as_previewed: str | None = Field(
        default=None,
        pattern=r"^\d{1,9}-[0-9a-f]{24}$",
        description="A preview's `fingerprint`. It is refused if other devices would now get it.",
    )

    def plan(self) -> Plan:
        for gate in self.gates.keys() - (known := set(Thresholds.__struct_fields__)):
            raise InputError(f"There is no gate {gate!r}. {suggestion(gate, sorted(known))}")
        for gate, it in self.gates.items():
            if it and it > 1 and gate not in FACTOR_GATES:
                raise InputError(f"The gate {gate} takes a share. Write {it:g}% or {it / 100:g}.")
        plan = msgspec.convert(self.model_dump(), Plan)
        return plan.for_the_agent() if self.model == AGENT else plan


@router.post("")
def start_rollout(ctx: Ctx, body: RolloutRequest, page: Paged) -> rollout_views.RolloutDetail:
    with ctx.fleet.read() as work:
        found = survey(work, body.model, body.version, body.plan())
    starting.check_as_previewed(found, body.as_previewed)
    started = starting.start(ctx.fleet, ctx.write(body), found)
    return show_rollout(ctx, started.id, page).model_copy(update={"notices": found.notices})


@router.post("/preview")
def preview_rollout(ctx: Ctx, body: RolloutRequest) -> preview.Preview:
    """Shows which devices would get what, which get nothing and why, and the bytes to send."""
    return preview.preview(ctx.fleet, body.model, body.version, body.plan())


@router.get("")
def list_rollouts(ctx: Ctx, page: Paged) -> list[rollout_views.RolloutView]:
    with ctx.fleet.read() as work:
        return [rollout_views.summary(work, it) for it in page.rows(rollout_search.matching(work))]


@router.get("/{rollout_id}")
def show_rollout(ctx: Ctx, rollout_id: RowId, page: Paged) -> rollout_views.RolloutDetail:
    """Shows a rollout, with one page of its devices."""
    with ctx.fleet.read() as work:
        return rollout_views.detail(work, actions.find_rollout(work, rollout_id), page.span)


@router.get("/{rollout_id}/decisions")
def list_decisions(ctx: Ctx, rollout_id: RowId, page: Paged) -> list[rollout_views.DecisionView]:
    with ctx.fleet.read() as work:
        found = rollout_search.decisions(work, actions.find_rollout(work, rollout_id))
        return [rollout_views.decision(row) for row in page.rows(found)]


@router.post("/{rollout_id}/actions/{verb}")
def steer_rollout(
    ctx: Ctx,
    rollout_id: RowId,
    verb: Verb,
    page: Paged,
    if_state: State | None = None,
    if_wave: int | None = None,
) -> rollout_views.RolloutDetail:
    """Pauses, resumes, promotes, aborts, retries or rolls back a rollout.

    With `if_state` or `if_wave` (from 1), it is refused once the rollout has moved on.
    """
    with ctx.write() as work:
        rollout = actions.find_rollout(work, rollout_id)
        if if_state not in (None, rollout.state) or if_wave not in (None, rollout.wave + 1):
            now = f"{actions.state_name(rollout)}, in wave {rollout.wave + 1}"
            raise ConflictError(f"The rollout is now {now}. Look again; nothing was changed.")
        progress.decide(work, rollout, verb, f"{ctx.caller.name} ordered: {verb}.")
        actions.VERBS[verb](work, rollout)
    return show_rollout(ctx, rollout_id, page)
