"""Adds the source model to a release as its reserve, so that devices can time it too.

The reserve is a release folder inside the release's own. Nothing that lists targets sees it.
"""

import shutil
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from edgefleet_builder.backends import changes_numbers
from edgefleet_builder.job import Job
from edgefleet_builder.report import ArtifactReport, Report
from edgefleet_ota.release import RESERVE_FOLDER
from edgefleet_targets.profiles import RESERVE, Target, reserve_target

MOST_BYTES = 128 * 10**6  # Devices download it only to time it, and again for each release.


def is_allowed(jobs: Collection[Job]) -> bool:
    """With `min_speedup`, the user has found the source too slow."""
    is_wanted = all(job.spec.reserve and not job.spec.budget.min_speedup for job in jobs)
    return is_wanted and sum(job.source.size for job in jobs) <= MOST_BYTES


def targets(jobs: Collection[Job], wanted: Sequence[Target]) -> list[Target]:
    """The reserve's target, unless the source is among those wanted or nothing else is."""
    if not is_allowed(jobs):
        return []
    has_source = any(it.name in ("cpu", RESERVE) for it in wanted)
    is_changed = any(changes_numbers(job, it) for job in jobs for it in wanted)
    return [reserve_target()] if is_changed and not has_source else []


def set_aside(report: Report, stage: Path) -> Report:
    """Moves the reserve to its place, and out of the report's artifacts."""

    def others(artifacts: Iterable[ArtifactReport]) -> tuple[ArtifactReport, ...]:
        return tuple(it for it in artifacts if it.target != RESERVE)

    parts = {name: replace(it, artifacts=others(it.artifacts)) for name, it in report.parts.items()}
    passed = [it for it in report.artifacts if it.status == "passed"]
    report = replace(report, artifacts=others(report.artifacts), parts=parts)
    size = next((it.bytes for it in passed if it.target == RESERVE), None)
    if size is None or all(it.precision == "fp32" for it in passed):
        shutil.rmtree(stage / RESERVE, ignore_errors=True)
        return report
    (stage / RESERVE_FOLDER).mkdir()
    (stage / RESERVE).rename(stage / RESERVE_FOLDER / RESERVE)
    return replace(report, reserve_bytes=size)
