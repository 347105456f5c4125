"""The list of releases, one release, and two side by side."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Response
from sqlmodel import col, select

from edgefleet_ota.manifest import AGENT, Manifest
from edgefleet_ota.telemetry import percentile
from edgefleet_server.api.common import Ctx
from edgefleet_server.dashboard import census, paging, scores, traffic
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.domain.stats import Stats
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring import series
from edgefleet_server.monitoring.rollups import DAY
from edgefleet_server.registry import comparisons, releases
from edgefleet_server.store.tables.access import AuditEntry
from edgefleet_server.store.tables.registry import Artifact, Release
from edgefleet_server.store.tables.rollouts import Rollout
from edgefleet_server.trust import repository

router = APIRouter()

ROWS, ROLLOUTS = 25, 5
FIELD_SECONDS = 7 * DAY


@dataclass(frozen=True)
class Evidence:
    """All that is known of one artifact."""

    artifact: Artifact
    field: Stats
    devices: int

    @property
    def interval(self) -> tuple[float, float] | None:
        """Of the change, which is the builder's drop turned round."""
        drop = self.artifact.figures.interval if self.artifact.figures else None
        return (-drop[1], -drop[0]) if drop else None

    @property
    def error_rate(self) -> float | None:
        return traffic.failure_rate(self.field)

    def field_ms(self, share: float) -> float | None:
        return percentile(self.field.model_latency, share)


@router.get("/releases")
def list_releases(ctx: Ctx, model: str = "", page: paging.PageNumber = 1) -> Response:
    query = select(Release).order_by(col(Release.published).desc())
    with ctx.fleet.read() as work:
        query = query.where(Release.name == model) if model else query
        listing = paging.of_query(work, query, page, ROWS)
        return render(
            ctx.request,
            "releases",
            work,
            listing=listing,
            rows=[(it, releases.artifacts_of(work, it.name, it.version)) for it in listing.items],
            models=work.db.exec(select(Release.name).distinct().order_by(Release.name)).all(),
            census=census.take(work),
            carries_samples=releases.carries_samples,
            can_sign=repository.holds(work, "release"),
        )


@router.get("/releases/{name}/{version}")
def show_release(
    ctx: Ctx, name: str, version: str, beside: Annotated[str, Query(alias="compare")] = ""
) -> Response:
    with ctx.fleet.read() as work:
        release, counts = releases.find_release(work, name, version), census.take(work)
        ours = _evidence(work, release, counts)
        theirs = (
            _evidence(work, releases.find_release(work, name, beside), counts) if beside else {}
        )
        artifacts = [it.artifact for it in ours.values()]
        comparison = _comparison(work, release, beside)
        old = comparison.old if comparison else beside
        before = releases.artifacts_of(work, name, old)
        others = select(Release.version).where(Release.name == name, Release.version != version)
        rollouts = select(Rollout).filter_by(model=name, version=version).limit(ROLLOUTS)
        publisher = select(AuditEntry.who).filter_by(
            action="publish_release", subject=f"{name}:{version}"
        )
        return render(
            ctx.request,
            "release",
            work,
            release=release,
            evidence=ours,
            beside=beside,
            theirs=theirs,
            comparison=comparison,
            old=old,
            pairs=scores.pair_up(_models(work, artifacts), _models(work, before)) if old else [],
            remarks={version: _remarks(artifacts)} | ({old: _remarks(before)} if old else {}),
            carries_samples=releases.carries_samples(artifacts),
            manifests={it.target: releases.read_manifest(work, it.manifest) for it in artifacts},
            signer=releases.signer_of(work, artifacts),
            publisher=work.db.exec(publisher.order_by(col(AuditEntry.id))).first(),
            running=counts.running(name, version),
            others=[
                (it, f"Beside {it}")
                for it in work.db.exec(others.order_by(col(Release.published).desc()))
            ],
            rollouts=census.progress_of(
                work, work.db.exec(rollouts.order_by(col(Rollout.id).desc())).all()
            ),
        )


def _comparison(work: Work, release: Release, beside: str) -> comparisons.ComparisonView | None:
    """With the chosen release, or else with the latest earlier one that has been rolled out."""
    if release.name == AGENT or release.collected:
        return None
    others = select(Release.version).filter_by(name=release.name, collected=None)
    if beside:
        others = others.where(Release.version == beside)
    else:
        used = select(Rollout.version).filter_by(model=release.name, reverting=False)
        others = others.where(Release.published < release.published)
        others = others.order_by(
            col(Release.version).in_(used).desc(), col(Release.published).desc()
        )
    old = work.db.exec(others.limit(1)).first()
    return (
        comparisons.view(comparisons.compare(work, release.name, old, release.version))
        if old
        else None
    )


def _models(work: Work, artifacts: Iterable[Artifact]) -> list[Manifest]:
    """A release of the agent has no scores."""
    manifests = (releases.read_manifest(work, it.manifest) for it in artifacts)
    return [it for it in manifests if isinstance(it, Manifest)]


def _remarks(artifacts: Iterable[Artifact]) -> list[str]:
    """What the builder warned of, each once."""
    figures = [it.figures for it in artifacts if it.figures]
    notes = [f"{it.target}: {note}" for it in figures for note in it.notes]
    return list(dict.fromkeys([*(text for it in figures for text in it.warnings), *notes]))


def _evidence(work: Work, release: Release, counts: census.Census) -> dict[str, Evidence]:
    key = (release.name, release.version)
    field = series.by_target(work, work.now - FIELD_SECONDS, *key)
    return {
        it.target: Evidence(it, field.get(it.target, Stats()), counts.artifacts[(*key, it.target)])
        for it in releases.artifacts_of(work, *key)
    }
