"""A whole build: from a spec and some targets to a release and its report."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from builder import output
from builder.artifact import build_artifact, time_model
from builder.backends import Built, Recipe
from builder.cache import BuildCache
from builder.checks.mistakes import data_warnings, source_warnings
from builder.job import Job, open_job
from builder.progress import Progress, Step
from builder.report import ArtifactReport, Reference, Report
from builder.report.page import render_page
from builder.search.judge import Judge
from builder.source import reference_target
from device_targets.errors import InputError
from device_targets.profiles import Target, find_target
from ota.build_figures import REPORT_FILE
from ota.formats import encode_readably
from ota.manifest import encode_manifest, manifest_path, parse_manifest
from ota.release import read_release

AnyPath = str | os.PathLike[str]
SLOWER = 1.1
NOTICEABLE_MS = 0.1


def build(
    spec_path: AnyPath,
    targets: Iterable[str],
    out: AnyPath,
    *,
    previous: AnyPath | None = None,
    rebuild: bool = False,
    progress: Callable[[Step], None] | None = None,
) -> Report:
    """Writes an artifact for each target that keeps the budget. The report names the others.

    `targets` are names, or paths of profiles. The recipes of the `previous` release are tried
    first; by default that is an earlier version in `out`. `rebuild` ignores cached work.
    Raises InputError for a wrong spec, model or data, and then leaves `out` as it was.
    """
    folder, profiles = Path(out), _profiles(targets)
    output.check_output(folder, list(profiles))
    with (
        tempfile.TemporaryDirectory(prefix="edgefleet-") as scratch,
        output.staging(folder) as stage,
    ):
        job = open_job(Path(spec_path), Path(scratch), Progress(progress))
        quantising = _check_data(job, profiles.values())
        recipes = _previous_recipes(job, Path(previous) if previous else None, folder)
        run = _Run(job, stage, rebuild)
        reference = run.reference()
        artifacts = [run.artifact(target, recipes.get(name)) for name, target in profiles.items()]
        report = Report(
            name=job.spec.name,
            version=job.spec.version,
            reference=reference,
            artifacts=tuple(_with_speed_note(artifact, reference) for artifact in artifacts),
            warnings=(*reference.warnings, *data_warnings(job, quantising=quantising)),
        )
        (stage / REPORT_FILE).write_bytes(encode_readably(report))
        (stage / "report.html").write_text(render_page(report), "utf-8")
        output.install(stage, folder, job, list(profiles))
    return report


class _Run:
    """Does each part of a build, or takes it from the cache."""

    def __init__(self, job: Job, stage: Path, rebuild: bool) -> None:
        self._job, self._stage, self._rebuild = job, stage, rebuild
        self._judge, self._cache = Judge(job), BuildCache(job)

    def reference(self) -> Reference:
        if not self._rebuild and (found := self._cache.restore("reference", Reference)):
            return found
        job, metric, score = self._job, self._judge.metric, self._judge.reference.score
        warnings = tuple(source_warnings(job, score))
        performance = time_model(
            job, Built(reference_target(job.source.format), (job.source.path,))
        )
        samples, budget = len(job.evaluation.samples), round(metric.budget, 9)
        made = Reference(
            metric.name, round(score, 3), budget, samples, job.source.size, performance, warnings
        )
        self._cache.store("reference", made)
        return made

    def artifact(self, target: Target, previous: Recipe | None) -> ArtifactReport:
        job, folder, key = self._job, self._stage / target.name, (target, previous)
        job.progress.subject = target.name
        report = None if self._rebuild else self._cache.restore(key, ArtifactReport, folder)
        if report is None:
            report = build_artifact(job, self._judge, target, previous, self._stage)
            # A refusal may come from this machine, such as a tool that could not be installed.
            if all(trial.problem is None for trial in report.trials) and report.score is not None:
                self._cache.store(key, report, folder)
        if report.status == "passed":  # The cached artifact may have had another name.
            path = self._stage / manifest_path(target.name)
            names = {"name": job.spec.name, "version": job.spec.version}
            manifest = msgspec.structs.replace(parse_manifest(path.read_bytes()), **names)
            path.write_bytes(encode_manifest(manifest))
        return report


def _profiles(names: Iterable[str]) -> dict[str, Target]:
    found = map(find_target, [names] if isinstance(names, str) else map(str, names))
    profiles = {target.name: target for target in found}
    if not profiles:
        raise InputError("Name at least one target. `edgefleet target list` shows them.")
    return profiles


def _check_data(job: Job, targets: Iterable[Target]) -> bool:
    """Whether any target will change the model's numbers."""
    changing = [target for target in targets if job.source.is_float and target.backend != "source"]
    for target in changing:
        has_data = job.calibration or job.spec.data.evaluation
        if not (job.calibration if "int8" in target.precisions else has_data):
            raise InputError(
                f"The target {target.name} needs calibration data. Under [data], set `calibration` "
                "to a folder of about 100 typical inputs. They need no labels."
            )
    return bool(changing)


def _previous_recipes(job: Job, previous: Path | None, out: Path) -> dict[str, Recipe]:
    def recipes() -> Iterator[tuple[str, Recipe]]:
        manifests = output.artifacts_in(out)
        if previous:
            manifests = {name: a.manifest for name, a in read_release(previous).items()}
        for name, manifest in manifests.items():
            # Building the same version again must give what it gave the first time.
            earlier = manifest.version != job.spec.version or manifest.recipe.get("inherited")
            if previous or (manifest.name == job.spec.name and earlier):
                try:
                    yield name, msgspec.convert(manifest.recipe, Recipe)
                except msgspec.ValidationError:  # From a back end that records something else.
                    continue

    return {name: recipe for name, recipe in recipes() if recipe.quantises}


def _with_speed_note(artifact: ArtifactReport, reference: Reference) -> ArtifactReport:
    ours, theirs = artifact.performance, reference.performance
    comparable = artifact.int8_mac_share and ours and not ours.stand_in
    if not (
        comparable and ours and theirs and ours.p50_ms > SLOWER * theirs.p50_ms + NOTICEABLE_MS
    ):
        return artifact
    note = f"It ran slower here than the source: {ours.p50_ms:.3g} ms, not {theirs.p50_ms:.3g}."
    return msgspec.structs.replace(artifact, notes=(*artifact.notes, note))
