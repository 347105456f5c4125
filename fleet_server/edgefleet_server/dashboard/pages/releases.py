"""The list of releases, one release, and two side by side."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Response

from edgefleet_ota.manifest import AGENT, Manifest
from edgefleet_ota.telemetry import percentile
from edgefleet_server.api.common import Ctx
from edgefleet_server.dashboard import paging, scores, traffic
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.domain.stats import Stats
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring import series
from edgefleet_server.monitoring.rollups import DAY
from edgefleet_server.queries import (
    audit_search,
    counts,
    release_search,
    rollout_search,
    rollout_views,
    timing_views,
)
from edgefleet_server.registry import comparisons, releases
from edgefleet_server.store.tables.registry import Artifact, Release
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
        """The confidence interval of the change in accuracy."""
        drop = self.artifact.figures.interval if self.artifact.figures else None
        return (-drop[1], -drop[0]) if drop else None

    @property
    def error_rate(self) -> float | None:
        return traffic.failure_rate(self.field)

    def field_ms(self, share: float) -> float | None:
        return percentile(self.field.model_latency, share)


@router.get("/releases")
def list_releases(ctx: Ctx, model: str = "", page: paging.PageNumber = 1) -> Response:
    with ctx.fleet.read() as work:
        listing = paging.of_results(release_search.newest_first(work, model), page, ROWS)
        return render(
            ctx.request,
            "releases",
            work,
            listing=listing,
            rows=[(it, releases.artifacts_of(work, it.name, it.version)) for it in listing.items],
            models=release_search.model_names(work),
            version_counts=counts.versions_in_use(work),
            carries_samples=releases.carries_samples,
            can_sign=repository.holds(work, "release"),
        )


@router.get("/releases/{name}/{version}")
def show_release(
    ctx: Ctx, name: str, version: str, beside: Annotated[str, Query(alias="compare")] = ""
) -> Response:
    with ctx.fleet.read() as work:
        release, versions = releases.find_release(work, name, version), counts.versions_in_use(work)
        ours = _evidence(work, release, versions)
        theirs = (
            _evidence(work, releases.find_release(work, name, beside), versions) if beside else {}
        )
        artifacts = releases.artifacts_of(work, name, version)
        comparison = _comparison(work, release, beside)
        old = comparison.old if comparison else beside
        before = releases.artifacts_of(work, name, old)
        others = release_search.other_versions(work, name, version)
        rollouts = rollout_search.of_release(work, name, version).first(ROLLOUTS)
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
            scene_notices=releases.scene_notices(artifacts),
            manifests={
                it.target: releases.read_manifest(work, it.manifest)
                for it in (found.artifact for found in ours.values())
            },
            timings=timing_views.of_release(work, name, version),
            parts_of=releases.parts_of,
            signer=releases.signer_of(work, artifacts),
            publisher=audit_search.publisher_of(work, name, version),
            running=versions.running(name, version),
            others=[(it, f"Beside {it}") for it in others],
            rollouts=counts.progress_of(work, rollouts),
        )


def _comparison(work: Work, release: Release, beside: str) -> comparisons.ComparisonView | None:
    if release.name == AGENT or release.collected:
        return None
    if not (old := release_search.version_to_compare(work, release, beside)):
        return None
    return rollout_views.comparison(work, release.name, old, release.version)


def _models(work: Work, artifacts: Iterable[Artifact]) -> list[Manifest]:
    """Reads the manifests of models. A release of the agent has no scores, and is left out."""
    manifests = (releases.read_manifest(work, it.manifest) for it in artifacts)
    return [it for it in manifests if isinstance(it, Manifest)]


def _remarks(artifacts: Sequence[Artifact]) -> list[str]:
    """Lists the builder's warnings, each once."""
    figures = [it.figures for it in artifacts if it.figures]
    notes = [f"{it.target}: {note}" for it in figures for note in it.notes]
    lines = dict.fromkeys([*(text for it in figures for text in it.warnings), *notes])
    return [it for it in lines if it not in releases.scene_notices(artifacts)]  # Shown apart.


def _evidence(work: Work, release: Release, versions: counts.VersionCounts) -> dict[str, Evidence]:
    key = (release.name, release.version)
    field = series.by_target(work, work.now - FIELD_SECONDS, *key)
    return {
        it.target: Evidence(
            it, field.get(it.target, Stats()), versions.artifacts[(*key, it.target)]
        )
        for it in releases.artifacts_of(work, *key, reserve=True)
    }
