"""Runs the slow parts of a build, or takes their results from the cache."""

from pathlib import Path

import msgspec

from edgefleet_builder.artifact import build_artifact, time_model
from edgefleet_builder.backends import Built, Recipe
from edgefleet_builder.cache import BuildCache
from edgefleet_builder.checks.processing import check_processing
from edgefleet_builder.checks.sanity import check_source
from edgefleet_builder.job import Job
from edgefleet_builder.report import ArtifactReport, Reference
from edgefleet_builder.search.evaluator import Evaluator
from edgefleet_builder.source import reference_target
from edgefleet_ota.manifest import Manifest, encode_manifest, manifest_path, parse_manifest
from edgefleet_targets.profiles import Target


class BuildRunner:
    """Scores the source model and builds the artifacts of one job, into `stage`."""

    def __init__(self, job: Job, stage: Path, rebuild: bool) -> None:
        self._job, self._stage, self._rebuild = job, stage, rebuild
        self._evaluator, self._cache = Evaluator(job), BuildCache(job)

    def reference(self) -> Reference:
        """Checks, scores and times the source model. Raises InputError if it does not work."""
        spec, config = self._job.spec, self._job.source.config
        key = ("reference", spec.checks, spec.input, config.input, config.unsupported)
        if not self._rebuild and (found := self._cache.restore(key, Reference)):
            return found
        job, metric, score = self._job, self._evaluator.metric, self._evaluator.reference.score
        warnings = tuple(check_processing(job, score))
        check_source(job, score)
        performance = time_model(
            job, Built(reference_target(job.source.format), (job.source.path,))
        )
        samples, budget = len(job.evaluation.samples), round(metric.budget, 9)
        reference = Reference(
            metric.name, round(score, 3), budget, samples, job.source.size, performance, warnings
        )
        self._cache.store(key, reference)
        return reference

    def artifact(self, target: Target, previous: Recipe | None) -> ArtifactReport:
        job, folder, key = self._job, self._stage / target.name, (target, previous)
        job.progress.subject = target.name
        report = None if self._rebuild else self._cache.restore(key, ArtifactReport, folder)
        if report is None:
            report = build_artifact(job, self._evaluator, target, previous, self._stage)
            # A refusal may come from this machine, such as a tool that could not be installed.
            if all(trial.problem is None for trial in report.trials) and report.score is not None:
                self._cache.store(key, report, folder)
        if report.status == "passed":
            stamp_manifest(job, self._stage, target.name)
        return report


def stamp_manifest(job: Job, stage: Path, target: str) -> Manifest:
    """Writes the fields that are not part of the cache's key."""
    path = stage / manifest_path(target)
    manifest = msgspec.structs.replace(
        parse_manifest(path.read_bytes()),
        name=job.spec.name,
        version=job.spec.version,
        origin=job.source.origin,
        data=job.data_used,
    )
    path.write_bytes(encode_manifest(manifest))
    return manifest
