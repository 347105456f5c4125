"""Publishes and describes releases. An artifact, once published, never changes."""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel
from sqlmodel import delete, select
from tuf.api.metadata import Targets

from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_ota.agent_release import AgentManifest, AnyManifest, parse_any_manifest, target_of
from edgefleet_ota.build_figures import MAX_REPORT_BYTES, BuildReport
from edgefleet_ota.formats import CODE, PROGRAM, decode
from edgefleet_ota.manifest import AGENT, MAX_MANIFEST_BYTES, Manifest, scene_notice
from edgefleet_ota.trust.fleet import target_path
from edgefleet_ota.trust.signing import list_manifests, unlist_release
from edgefleet_server.errors import ConflictError, UnknownError
from edgefleet_server.fleet import Work
from edgefleet_server.registry import agents, restrictions
from edgefleet_server.store.tables.registry import (
    Artifact,
    BuilderComparison,
    FieldComparison,
    ModelFile,
    Release,
)
from edgefleet_server.trust import repository
from edgefleet_targets.profiles import RESERVE

MAX_ARTIFACTS = 32


class PartView(BaseModel):
    name: str
    task: str
    precision: str
    bytes: int


class ArtifactView(BaseModel):
    target: str
    precision: str
    metric: str
    score: float
    drop: float
    bytes: int
    manifest: str
    parts: list[PartView] = []  # With steps: each of its models, the main one first.
    steps: list[str] = []
    has_code: bool = False  # It goes only to devices whose own file says allow_code.
    scenes: int = 0  # If any, it was made smaller for so many scenes, and suits no other.


class ReleaseView(BaseModel):
    name: str
    version: str
    published: float
    withdrawn: float | None
    collected: float | None
    restriction: dict[str, list[str]]  # Its model's.
    artifacts: list[ArtifactView]
    reserve: ArtifactView | None = None  # The source model, for where it is timed as the fastest.
    carries_samples: bool | None  # The user's own, to every device. Null if 0.1.0 built it.


def publish(work: Work, hashes: Sequence[str], signed_targets: str | None) -> Release:
    """Publishes a release whose files are uploaded. Publishing the same again changes nothing.

    `signed_targets` lists the manifests, where the release key is kept off the server.
    """
    manifests = {sha256: read_manifest(work, sha256) for sha256 in hashes}
    if len(names := {(it.name, it.version) for it in manifests.values()}) != 1:
        raise InputError("The manifests must all be of one release.")
    name, version = names.pop()
    release = work.db.get(Release, (name, version))
    if release and (release.withdrawn or release.collected):
        gone = "withdrawn" if release.withdrawn else "collected"
        raise ConflictError(f"{name}:{version} was {gone}. Publish it as a new version.")
    if release is None:
        inherited = restrictions.of(work, name)
        release = Release(name=name, version=version, published=work.now, restriction=inherited)
        work.db.add(release)
    if work.db.get(Artifact, (name, version, RESERVE)):  # It keeps its first, from any later build.
        manifests = {sha: it for sha, it in manifests.items() if target_of(it) != RESERVE}
    for sha256, manifest in manifests.items():
        _add_artifact(work, sha256, manifest)
    if not (artifacts := artifacts_of(work, name, version)):
        raise InputError("That is only a release's reserve. Publish the folder that holds it.")
    if len(artifacts) > MAX_ARTIFACTS:
        raise TooLargeError(f"A release has at most {MAX_ARTIFACTS} artifacts.")

    paths = {target_path(name, version, target_of(it)): sha for sha, it in manifests.items()}
    if signed_targets:
        repository.accept(work, targets=repository.parse_draft(signed_targets, Targets))
    if not _are_signed(work, paths):
        contents = {path: work.blobs.read(sha256) for path, sha256 in paths.items()}
        repository.edit_targets(work, lambda draft: list_manifests(draft, contents))
    return release


def keep_figures(work: Work, release: Release, report_sha256: str) -> None:
    """Stores the figures from a build's report.

    A report of another release is passed over: a refused build leaves one in a used folder.
    """
    report = decode(_upload(work, report_sha256, "report", MAX_REPORT_BYTES), BuildReport, "report")
    if (report.name, report.version) == (release.name, release.version):
        passed = {it.target: it for it in report.artifacts if it.status == "passed"}
        for artifact in artifacts_of(work, release.name, release.version):
            artifact.figures = passed.get(artifact.target, artifact.figures)


def unsign(work: Work, release: Release, signed_targets: str | None) -> None:
    """Takes a release off the signed list, if the release key is at hand."""
    if signed_targets:
        repository.accept(work, targets=repository.parse_draft(signed_targets, Targets))
    elif repository.holds(work, "release"):
        repository.edit_targets(work, lambda it: unlist_release(it, release.name, release.version))


def find_release(work: Work, name: str, version: str) -> Release:
    if (release := work.db.get(Release, (name, version))) is None:
        raise UnknownError(f"{name}:{version} is not published. See `edgefleet release list`.")
    return release


def check_installable(work: Work, name: str, version: str) -> Release:
    release = find_release(work, name, version)
    if release.withdrawn:
        raise ConflictError(f"{name}:{version} was withdrawn, and devices refuse it.")
    if release.collected:
        raise ConflictError(f"The files of {name}:{version} were collected. Publish a new version.")
    return release


def artifacts_of(work: Work, name: str, version: str, *, reserve: bool = False) -> list[Artifact]:
    """Returns a release's artifacts, the highest rank first. Its reserve is left out, or last."""
    query = select(Artifact).where(Artifact.name == name, Artifact.version == version)
    rows = work.db.exec(query if reserve else query.where(Artifact.target != RESERVE))
    return sorted(rows, key=lambda row: (row.target == RESERVE, -row.profile.rank, row.target))


def describe(work: Work, release: Release) -> ReleaseView:
    rows = artifacts_of(work, release.name, release.version, reserve=True)
    artifacts = [
        ArtifactView(
            target=row.target,
            precision=row.precision,
            metric=row.scores.metric,
            score=row.scores.score,
            drop=round(row.scores.reference - row.scores.score, 4),
            bytes=row.size,
            manifest=row.manifest,
            has_code=CODE in row.requires,
            scenes=row.scores.scenes,
            **(_program_of(work, row) if PROGRAM in row.requires and not release.collected else {}),
        )
        for row in rows
    ]
    return ReleaseView(
        **release.model_dump(),
        artifacts=[it for it in artifacts if it.target != RESERVE],
        reserve=next((it for it in artifacts if it.target == RESERVE), None),
        carries_samples=carries_samples(rows),
    )


def _program_of(work: Work, row: Artifact) -> dict[str, Any]:
    manifest = read_manifest(work, row.manifest)
    assert isinstance(manifest, Manifest)
    return {"parts": parts_of(manifest), "steps": list(map(str, manifest.steps))}


def parts_of(manifest: Manifest) -> list[PartView]:
    return [
        PartView(
            name=name,
            task=part.pipeline.task,
            precision=str(part.recipe.get("precision", part.precision)),
            bytes=sum(it.size for it in part.model_files),
        )
        for name, part in manifest.all_parts.items()
    ]


def scene_notices(artifacts: Iterable[Artifact]) -> list[str]:
    scenes = max((it.scores.scenes for it in artifacts), default=0)
    return [scene_notice(scenes)] if scenes else []


def carries_samples(artifacts: Sequence[Artifact]) -> bool | None:
    """Whether the known answers are the user's own samples. None if the builder did not say."""
    said = {it.synthetic for it in artifacts if it.name != AGENT}
    return True if False in said else None if None in said else False


def read_manifest(work: Work, sha256: str) -> AnyManifest:
    return parse_any_manifest(_upload(work, sha256, "manifest", MAX_MANIFEST_BYTES))


def signer_of(work: Work, artifacts: Sequence[Artifact]) -> str | None:
    """Returns the id of the release key, if the signed list names all these artifacts."""
    paths = {target_path(it.name, it.version, it.target): it.manifest for it in artifacts}
    signed = paths and _are_signed(work, paths)
    return repository.keyid_of(repository.newest(work, "root"), "release") if signed else None


def _upload(work: Work, sha256: str, what: str, limit: int) -> bytes:
    if (size := work.blobs.size(sha256)) is None:
        raise InputError(f"The {what} {sha256[:12]} has not been uploaded.")
    if size > limit:
        raise TooLargeError(f"A {what} has at most {limit >> 20} MiB.")
    return work.blobs.read(sha256)


def _add_artifact(work: Work, sha256: str, manifest: AnyManifest) -> None:
    name, version, target = manifest.name, manifest.version, target_of(manifest)
    earlier = work.db.get(Artifact, (name, version, target))
    if earlier and earlier.manifest != sha256:
        raise ConflictError(
            f"{name}:{version} already has a different artifact for {target}, and a published "
            "artifact never changes. Raise the version."
        )
    for file in manifest.published_files:
        if work.blobs.size(file.sha256) != file.size:
            raise InputError(f"{file.path} has not been uploaded.")
    if earlier is None and target != RESERVE:  # The builder compared the release without this one.
        for table in (BuilderComparison, FieldComparison):  # They were of its other artifacts.
            work.db.exec(delete(table).filter_by(name=name, version=version))
    work.db.merge(ModelFile(sha256=sha256, name=name, version=version))
    for file in manifest.published_files:
        tensor_map = file.tensor_map.sha256 if file.tensor_map else None
        work.db.merge(
            ModelFile(sha256=file.sha256, name=name, version=version, tensor_map=tensor_map)
        )
    if isinstance(manifest, AgentManifest):
        work.db.merge(agents.artifact_row(sha256, manifest))
    else:
        work.db.merge(_artifact_row(sha256, manifest, earlier))


def _artifact_row(sha256: str, manifest: Manifest, earlier: Artifact | None) -> Artifact:
    said = {it.known_answers.synthetic for it in manifest.all_parts.values()}
    return Artifact(
        name=manifest.name,
        version=manifest.version,
        target=manifest.target.name,
        manifest=sha256,
        profile=manifest.target,
        requires=manifest.requires,
        precision=manifest.precision,
        scores=manifest.scores,
        size=manifest.model_bytes,
        synthetic=False if False in said else None if None in said else True,
        figures=earlier.figures if earlier else None,
    )


def _are_signed(work: Work, hashes: dict[str, str]) -> bool:
    listed = repository.newest(work, "targets").targets
    return all(p in listed and listed[p].hashes.get("sha256") == sha for p, sha in hashes.items())
