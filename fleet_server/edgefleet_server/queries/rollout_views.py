"""Rollouts as the API shows them."""

from collections.abc import Sequence
from typing import Any

import msgspec
from pydantic import BaseModel
from sqlmodel import col, func, select

from edgefleet_server.devices.inventory import is_online
from edgefleet_server.domain.plan import Finding, Outcome
from edgefleet_server.domain.states import State, Step
from edgefleet_server.fleet import Work
from edgefleet_server.registry import comparisons
from edgefleet_server.registry.comparisons import ComparisonView, SiteView
from edgefleet_server.registry.releases import artifacts_of, carries_samples
from edgefleet_server.rollouts import site_evidence
from edgefleet_server.rollouts.members import members_of
from edgefleet_server.store.tables.devices import DeviceVersion
from edgefleet_server.store.tables.rollouts import Decision, Member, Rollout


class RolloutView(BaseModel):
    id: int
    model: str
    version: str
    state: State
    reason: str
    wave: int  # From 1.
    waves: int
    reverting: bool
    counts: dict[Step, int]
    serving: int  # Its devices that serve the release now.
    held: dict[str, str]  # The sites that it leaves out, and why.
    created: float


class MemberView(BaseModel):
    name: str
    state: Step
    reason: str
    bytes_received: int
    wave: int
    target: str | None
    online: bool
    serving: str | None  # The version.


class GateView(BaseModel):
    gate: str
    target: str
    outcome: Outcome
    sentence: str
    value: float | None
    limit: float | None
    samples: int


class DecisionView(BaseModel):
    at: float
    wave: int
    action: str
    sentence: str
    gates: list[GateView]


class RolloutDetail(RolloutView):
    plan: dict[str, Any]
    comparisons: list[ComparisonView]
    site_tests: list[SiteView]  # On the devices' own labelled samples.
    carries_samples: bool | None
    gates: list[GateView]  # The latest.
    devices: list[MemberView]
    notices: list[str] = []  # Only in the reply to its start.


def decision(row: Decision) -> DecisionView:
    return DecisionView(
        at=row.at,
        wave=row.wave + 1,
        action=row.action,
        sentence=row.sentence,
        gates=_gates(row.findings),
    )


def _gates(findings: Sequence[Finding]) -> list[GateView]:
    return [GateView(**msgspec.structs.asdict(finding)) for finding in findings]


def comparison(work: Work, model: str, old: str, new: str) -> ComparisonView:
    """Compares two releases, and adds what devices have found on their own samples."""
    found = comparisons.compare(work, model, old, new)
    return comparisons.view(found, site_evidence.results(work, model, old, new))


def site_tests(work: Work, rollout: Rollout) -> list[SiteView]:
    return comparisons.site_views(site_evidence.tests_of(work, rollout).results)


def serving(work: Work, rollout: Rollout) -> int:
    ours = (col(Member.device) == DeviceVersion.device) & (col(Member.rollout) == rollout.id)
    query = select(func.count()).select_from(DeviceVersion)
    query = query.filter_by(model=rollout.model, version=rollout.version)
    return work.db.exec(query.join(Member, ours)).one()


def held(work: Work, rollout: Rollout) -> dict[str, str]:
    """Says where and why it is held, but for sites at which it would have reached nobody."""
    skipped = select(Member.reason).filter_by(rollout=rollout.id, state=Step.SKIPPED).distinct()
    reasons = set(work.db.exec(skipped)) if rollout.held else set()
    return {
        site: it.reason
        for site, it in rollout.held.items()
        if it.reason in reasons or it.stops(rollout.version, rollout.version)
    }


def summary(work: Work, rollout: Rollout) -> RolloutView:
    query = select(Member.state, func.count()).where(Member.rollout == rollout.id)
    counts = {Step(step): count for step, count in work.db.exec(query.group_by(Member.state))}
    return RolloutView(
        id=rollout.id,
        model=rollout.model,
        version=rollout.version,
        state=State(rollout.state),
        reason=rollout.reason,
        wave=rollout.wave + 1,
        waves=rollout.waves,
        reverting=rollout.reverting,
        counts=counts,
        serving=serving(work, rollout),
        held=held(work, rollout),
        created=rollout.created,
    )


def detail(work: Work, rollout: Rollout, page: slice) -> RolloutDetail:
    devices = [
        MemberView(
            name=device.name,
            state=Step(member.state),
            reason=member.reason,
            bytes_received=member.bytes_earlier + member.bytes_now,
            wave=member.wave + 1,
            target=member.target,
            online=is_online(device, work.now),
            serving=now.version if (now := device.serving(rollout.model)) else None,
        )
        for member, device in members_of(work, rollout, page)
    ]
    return RolloutDetail(
        **dict(summary(work, rollout)),
        plan=msgspec.to_builtins(rollout.plan),
        carries_samples=carries_samples(artifacts_of(work, rollout.model, rollout.version)),
        comparisons=list(map(comparisons.view, rollout.comparisons)),
        site_tests=site_tests(work, rollout),
        gates=_gates(rollout.findings),
        devices=devices,
    )
