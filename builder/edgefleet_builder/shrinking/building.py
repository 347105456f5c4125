"""Builds the first of the plan's models whose artifacts keep the budget and reach the speed.

All the targets of a release get the same model, so that callers see one set of tensors.
"""

import dataclasses
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgefleet_builder.backends import Recipe
from edgefleet_builder.cache import BuildCache
from edgefleet_builder.job import Job, prepare
from edgefleet_builder.looks import usual_looks
from edgefleet_builder.report import ArtifactReport, Point, Tradeoff
from edgefleet_builder.report.tradeoff import nearest_points, speed_text
from edgefleet_builder.runner import BuildRunner, stamp_manifest
from edgefleet_builder.shrinking.candidates import Candidate, Size, why_not_smaller
from edgefleet_builder.shrinking.curve import Curve
from edgefleet_builder.shrinking.plan import Plan
from edgefleet_builder.shrinking.scenes import scenes_in
from edgefleet_builder.shrinking.speed import Speeds, is_at_hand
from edgefleet_common.errors import InputError
from edgefleet_ota.manifest import (
    Manifest,
    Shrunk,
    encode_manifest,
    manifest_path,
    parse_manifest,
    scene_notice,
)
from edgefleet_ota.release import Artifact
from edgefleet_targets.profiles import Target

Orders = Sequence[tuple[Target, Recipe | None]]

LOOKED_AT, NEAR_THRESHOLD = 64, 0.15


class Result(msgspec.Struct, frozen=True):
    artifacts: tuple[ArtifactReport, ...]
    tradeoff: Tradeoff
    warnings: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class _Attempt:
    """The artifacts of one model."""

    candidate: Candidate
    folder: Path
    artifacts: tuple[ArtifactReport, ...]
    points: dict[str, Point]  # By target.
    passed: list[str]


def build_faster(
    job: Job, orders: Orders, earlier: Sequence[Manifest], stage: Path, *, rebuild: bool
) -> Result:
    """Writes the artifacts that meet both aims into `stage`."""
    only = _only_size(job, earlier, [target.name for target, _ in orders])
    older = [it for it in earlier if it.version != job.spec.version]
    last = next((it.pipeline.image.size for it in older if it.pipeline.image), None)
    # The whole result is kept, because timings and timed training differ from run to run.
    cache, files = BuildCache(job), job.new_folder() / "release"
    key = ("faster", job.spec.shrink, [target for target, _ in orders], only)
    if rebuild or not (result := cache.restore(key, Result, files)):
        result = _Search(job, orders, rebuild).run(only, last, files)
        if all(it.status == "passed" for it in result.artifacts):
            cache.store(key, result, files)
    warnings: list[str] = []
    for folder in files.iterdir():
        shutil.move(folder, stage / folder.name)
        warnings += _contract_warnings(stamp_manifest(job, stage, folder.name), last)
    return replace(result, warnings=tuple(dict.fromkeys(warnings)))


def _only_size(job: Job, earlier: Sequence[Manifest], targets: Sequence[str]) -> Size | None:
    """The size that the spec sets, or else that of this release's artifacts for other targets."""
    size, image = job.spec.shrink.size, job.reference.spec.image
    if size and (problem := why_not_smaller(job)):
        raise InputError(f"{problem} Or remove size under [shrink].")
    if size and image and (size[0] > image.size[0] or size[1] > image.size[1]):
        raise InputError(
            f"The size under [shrink] is larger than the source's, {list(image.size)}."
        )
    if size:
        return size
    for it in earlier:
        is_own = (it.version, it.source_sha256) == (job.spec.version, job.source.digest)
        if is_own and it.target.name not in targets and image and it.pipeline.image:
            return it.pipeline.image.size
    return None


def _contract_warnings(manifest: Manifest, last: Size | None) -> Iterator[str]:
    if manifest.scores.scenes:
        yield scene_notice(manifest.scores.scenes)
    if not (manifest.shrunk and manifest.pipeline.image):
        return
    if (before := last or manifest.shrunk.source_size) != manifest.pipeline.image.size:
        yield (
            f"Callers of /v2 must send {manifest.pipeline.inputs[0]}, so it replaces a release of "
            "another size only with --accept-size. Callers who send pictures see no change. "
            f"To keep the tensors, set size = {list(before)} under [shrink]."
        )


class _Search:
    def __init__(self, job: Job, orders: Orders, rebuild: bool) -> None:
        job.progress.subject = "source"
        self._job, self._orders, self._rebuild = job, orders, rebuild
        self._source, self._wanted = Candidate(job), job.spec.budget.min_speedup or 1
        self._budget = round(job.metric.budget, 9)
        self._speeds = Speeds(self._source, [target for target, _ in orders])
        self._curve = Curve(self._source, self._speeds)
        self._attempts: dict[Candidate, _Attempt] = {}

    def run(self, only_size: Size | None, last_size: Size | None, into: Path) -> Result:
        plan = Plan(self._source, self._speeds, self._curve.keeps_budget, only_size, last_size)
        for candidate in (it for it in plan.candidates() if it not in self._attempts):
            attempt = self._build(candidate)
            # A target that gave no score at all cannot be built, however small the model.
            if len(attempt.passed) == sum(it.score is not None for it in attempt.artifacts):
                break
            hoped = self._speeds.at_best(candidate)
            plan.shortfall = max([1, *(hoped / it.speedup for it in attempt.points.values())])
        if not any(it.passed for it in self._attempts.values()):
            self._build_nearest(only_size)
        best = max(reversed(self._attempts.values()), key=lambda it: len(it.passed))
        into.mkdir(exist_ok=True)
        for target in best.passed:
            self._mark(best.candidate, best.folder / manifest_path(target))
            shutil.move(best.folder / target, into / target)
        points = list(self._curve.points.values()) + [
            replace(point, chosen=it is best and target in best.passed)
            for it in self._attempts.values()
            for target, point in it.points.items()
        ]
        tradeoff = Tradeoff(self._wanted, round(1000 * self._speeds.source_seconds, 3), (*points,))
        artifacts = (self._judged(it, best, tradeoff, plan.notes) for it in best.artifacts)
        return Result(tuple(artifacts), tradeoff)

    def _build(self, candidate: Candidate) -> _Attempt:
        folder = self._job.new_folder()
        runner, points = BuildRunner(candidate.job, folder, self._rebuild), {}
        artifacts = tuple(runner.artifact(*order) for order in self._orders)
        for it in (it for it in artifacts if it.status == "passed"):
            manifest = parse_manifest((folder / manifest_path(it.target)).read_bytes())
            points[it.target] = Point(
                model=candidate.name,
                target=it.target,
                precision=it.precision,
                score=it.score or 0,
                drop=it.drop or 0,
                speedup=self._speeds.of_artifact(candidate, Artifact(folder, manifest)),
                estimated=not is_at_hand(manifest.target),
            )
        passed = [target for target, it in points.items() if it.speedup >= self._wanted]
        self._attempts[candidate] = _Attempt(candidate, folder, artifacts, points, passed)
        return self._attempts[candidate]

    def _build_nearest(self, size: Size | None) -> None:
        """Builds the fastest model within the budget, so that a refusal can name a real speed."""

        def nearness(it: Candidate) -> tuple[float, float]:
            return -max(self._curve.points[it].drop, self._budget), self._speeds.at_best(it)

        allowed = [it for it in self._curve.points if not size or it.size == size]
        if not allowed:
            raise InputError("The model fails at that size. Remove size under [shrink].")
        if (nearest := max(allowed, key=nearness)) not in self._attempts:
            self._build(nearest)

    def _mark(self, candidate: Candidate, path: Path) -> None:
        job, manifest = self._job, parse_manifest(path.read_bytes())
        if not candidate.changes:
            return
        shrunk = Shrunk(
            changes=candidate.name,
            sha256=manifest.source_sha256,
            source_size=self._source.size,
            trained_on=candidate.trained_on,
        )
        manifest = replace(manifest, shrunk=shrunk, source_sha256=job.source.digest)
        if scenes := job.shared(scenes_in, lambda: scenes_in(job)):
            # Drift is then judged by the pictures on which its score holds.
            looks = usual_looks(dataclasses.replace(candidate.job, calibration=job.evaluation))
            scores = replace(manifest.scores, scenes=scenes)
            manifest = replace(manifest, scores=scores, usual_looks=looks)
        path.write_bytes(encode_manifest(manifest))

    def _luck(self, tradeoff: Tradeoff) -> Iterator[str]:
        """The evaluation data has chosen among the models that were fast enough."""
        fast = [it for it in tradeoff.points if (it.best_speedup or 0) >= self._wanted]
        if failed := sum(it.drop > self._budget for it in fast):
            yield (
                f"The same evaluation data had turned down {failed} other model{'s' * (failed > 1)}"
                ", so a narrow pass may be luck."
            )

    def _judged(
        self, artifact: ArtifactReport, best: _Attempt, tradeoff: Tradeoff, notes: Sequence[str]
    ) -> ArtifactReport:
        if artifact.score is None:
            return artifact
        if artifact.target in best.passed:
            point = best.points[artifact.target]
            said = f"It is {speed_text(point)} as the source"
            said += f", with {point.model}." if best.candidate.changes else "."
            return replace(artifact, notes=(said, *self._luck(tradeoff), *notes, *artifact.notes))
        job = self._job
        nearest = nearest_points(tradeoff, artifact.target, self._budget, job.metric.name)
        return replace(
            artifact,
            status="refused",
            reason=" ".join(filter(None, [nearest, artifact.reason])),
            notes=tuple(dict.fromkeys([*notes, *job.shared(_unsure, lambda: [*_unsure(job)])])),
        )


def _unsure(job: Job) -> Iterator[str]:
    """Says if boxes that any change of the model would move over the threshold fill the budget."""
    if job.spec.task != "detection" or job.metric.labelled:
        return
    pipeline, threshold = job.reference, job.reference.spec.output.score_threshold
    answers = (pipeline.answer(prepare(pipeline, it)) for it in job.search_samples[:LOOKED_AT])
    found = [it for answer in answers for it in answer]
    unsure = [it.label for it in found if it.score < threshold + NEAR_THRESHOLD]
    if 100 * len(unsure) > job.metric.budget * len(found):
        names = ", ".join(name for name, _ in Counter(unsure).most_common(3))
        yield (
            f"{len(unsure) / len(found):.0%} of the source's boxes score just over the threshold "
            f"of {threshold:g} ({names}), and few other models would repeat them. If they are "
            "wrong, raise score_threshold under [output], or give labelled evaluation data."
        )
