"""Compares two published releases: as the builder found them, or else from what they recorded."""

from collections.abc import Iterable
from functools import lru_cache, partial

import msgspec
from pydantic import BaseModel, Field

from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_ota.comparison import Comparison, Outcome, SiteResult, SiteVerdict, Subject
from edgefleet_ota.comparison.contract import Side
from edgefleet_ota.comparison.sites import FieldScores, with_field
from edgefleet_ota.formats import decode
from edgefleet_ota.manifest import AGENT, File, Manifest, Part, parse_manifest
from edgefleet_server.errors import ConflictError
from edgefleet_server.fleet import Work
from edgefleet_server.registry.releases import artifacts_of, find_release, read_manifest
from edgefleet_server.store.blobs import Blobs
from edgefleet_server.store.tables.registry import Artifact, BuilderComparison, FieldComparison
from edgefleet_targets.programs import MAIN
from edgefleet_targets.tasks import TASKS

MAX_FILE_BYTES = 32 * 2**20  # Of labels, or of recorded answers.


class CheckView(BaseModel):
    subject: Subject
    outcome: Outcome
    sentence: str


class SiteView(BaseModel):
    site: str
    on_devices: bool = Field(description="The samples stayed there, and only counts came.")
    verdict: SiteVerdict = Field(description="Where it is worse, a rollout is held.")
    samples: int
    old: float = Field(description="How right the old release was, from 0 to 1.")
    new: float
    interval: tuple[float, float] = Field(description="Of new less old, at 95%.")
    better: int
    worse: int
    gained: list[str] = Field(description="The ids of the samples that changed most.")
    lost: list[str]
    hidden: int = Field(description="Samples of which the device hid parts.")


class ComparisonView(BaseModel):
    old: str
    new: str
    checks: list[CheckView]
    refused: bool = False  # Unless its changes are accepted.
    samples: int = 0
    agreement: float | None = None
    settled_by_labels: bool = False
    mends_labels: bool = False
    confidence_fall: float = 0
    detections_factor: float = 1
    sites: list[SiteView] = []
    field_digest: str | None = None  # Of the server's samples that `sites` rests on.


def view(found: Comparison, on_devices: Iterable[SiteResult] = ()) -> ComparisonView:
    fields = msgspec.to_builtins(found) | {"sites": site_views([*found.sites, *on_devices])}
    return ComparisonView(**fields, refused=bool(found.objections))


def site_views(results: Iterable[SiteResult]) -> list[SiteView]:
    """Puts the sites where a release is worse first."""
    ordered = sorted(results, key=lambda it: (it.verdict != "worse", it.site))
    return [SiteView(**msgspec.structs.asdict(it)) for it in ordered]


def compare(work: Work, name: str, old: str, new: str) -> Comparison:
    if name == AGENT:
        raise InputError("Only the releases of a model can be compared.")
    for version in (old, new):
        if find_release(work, name, version).collected:
            raise ConflictError(f"The files of {name}:{version} were collected.")
    field = work.db.get(FieldComparison, (name, new, old))
    return with_field(_as_built(work, name, old, new), field.found if field else None)


def _as_built(work: Work, name: str, old: str, new: str) -> Comparison:
    if kept := work.db.get(BuilderComparison, (name, new, old)):
        return kept.found
    earlier = {it.target: it.manifest for it in artifacts_of(work, name, old)}
    plainest = list(earlier.values())[-1]
    pairs = (
        (earlier.get(it.target, plainest), it.manifest) for it in artifacts_of(work, name, new)
    )
    return _compare(work.blobs, tuple(pairs))


def keep(work: Work, name: str, found: Comparison) -> None:
    for version in (found.old, found.new):
        find_release(work, name, version)
    work.db.merge(BuilderComparison(name=name, version=found.new, old=found.old, found=found))


def keep_field(work: Work, name: str, old: str, new: str, found: FieldScores) -> None:
    for version in (old, new):
        find_release(work, name, version)
    if not all(it.tally.is_possible for it in found.sites):
        raise InputError("Those are not counts of samples. Run `edgefleet release compare`.")
    if found.sites:
        work.db.merge(FieldComparison(name=name, version=new, old=old, found=found))
    elif kept := work.db.get(FieldComparison, (name, new, old)):  # Its samples have gone.
        work.db.delete(kept)
    work.db.flush()


def has_classes(work: Work, name: str, version: str) -> bool:
    """Whether a release's task has classes. One from a plugin, which the server lacks, may."""
    if (manifest := any_manifest(work, name, version)) is None:
        return False
    task = manifest.pipeline.task
    return task not in TASKS.builtin or TASKS.find(task).has_classes


def may_rename(work: Work, name: str, version: str) -> bool:
    """Whether one of a release's steps may give labels that its model lacks."""
    manifest = any_manifest(work, name, version)
    return manifest is not None and any(it.may_rewrite for it in manifest.steps)


def labels_of(work: Work, name: str, version: str) -> tuple[str, ...]:
    """Returns a release's labels, or none if it has none or the server no longer holds them."""
    if (key := (labels_of, name, version)) not in work.remembered:
        artifacts = artifacts_of(work, name, version) if name != AGENT else []
        work.remembered[key] = _labels(work.blobs, artifacts[0].manifest) if artifacts else ()
    labels: tuple[str, ...] = work.remembered[key]
    return labels


def scene_looks(work: Work, artifact: Artifact) -> tuple[tuple[float, float], ...]:
    """Returns the looks of the scene that an artifact was made for, if it was and is still held."""
    is_known = artifact.scores.scenes and work.blobs.size(artifact.manifest) is not None
    return _usual_looks(work.blobs, artifact.manifest) if is_known else ()


@lru_cache(maxsize=256)
def _usual_looks(blobs: Blobs, manifest: str) -> tuple[tuple[float, float], ...]:
    return parse_manifest(blobs.read(manifest)).usual_looks


def any_manifest(work: Work, name: str, version: str) -> Manifest | None:
    artifacts = artifacts_of(work, name, version)
    manifest = read_manifest(work, artifacts[0].manifest) if artifacts else None
    return manifest if isinstance(manifest, Manifest) else None


@lru_cache(maxsize=256)  # A file never changes under its hash.
def _compare(blobs: Blobs, pairs: tuple[tuple[str, str], ...]) -> Comparison:
    from edgefleet_ota.comparison import programs, verdict  # On use, as it brings NumPy.
    from edgefleet_ota.comparison.recorded import RecordedAnswers

    def recorded(part: Part) -> RecordedAnswers | None:
        file = part.recorded_answers
        return decode(_read(blobs, file), RecordedAnswers, "recorded answers") if file else None

    def compared(old: Side, new: Side) -> Comparison:
        was, now = old.manifest.all_parts, new.manifest.all_parts
        records = {it: (recorded(was[it]), recorded(now[it])) for it in was.keys() & now.keys()}
        return programs.compare_programs(old, new, records)

    return verdict.worst(compared(_side(blobs, old), _side(blobs, new)) for old, new in pairs)


def _side(blobs: Blobs, sha256: str) -> Side:
    manifest = parse_manifest(blobs.read(sha256))
    return Side.of(manifest, partial(_labels, blobs, sha256))


@lru_cache(maxsize=64)
def _labels(blobs: Blobs, manifest: str, part: str = MAIN) -> tuple[str, ...]:
    file = parse_manifest(blobs.read(manifest)).all_parts[part].labels
    return tuple(_read(blobs, file).decode(errors="replace").splitlines()) if file else ()


def _read(blobs: Blobs, file: File) -> bytes:
    if file.size > MAX_FILE_BYTES:
        raise TooLargeError(f"{file.path} is past the limit of {MAX_FILE_BYTES >> 20} MiB.")
    return blobs.read(file.sha256)
