"""Writes a release into its folder. The builder replaces only what a build wrote there."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from edgefleet_builder.job import Job
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.formats import digest_of
from edgefleet_ota.manifest import Manifest, manifest_path, parse_manifest

COMPARED_FIELDS = ("task", "image", "text", "output")


def check_output(out: Path, targets: Sequence[str]) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Choose a folder for the release.")
    ours = artifacts_in(out)
    for name in targets:
        if name not in ours and (out / name).exists():
            raise InputError(f"{out / name} already exists, and is not an artifact. Move it.")


def artifacts_in(folder: Path) -> dict[str, Manifest]:
    found = {}
    for path in sorted(folder.glob(manifest_path("*"))):
        with contextlib.suppress(EdgefleetError):
            manifest = parse_manifest(path.read_bytes())
            if path == folder / manifest.path:
                found[manifest.target.name] = manifest
    return found


def belongs_to(manifest: Manifest, job: Job) -> bool:
    """Whether an artifact from an earlier build belongs to the same release as this job.

    It must have the same name, version, source, processing, tokenizer and labels.
    """
    theirs, ours = manifest.pipeline, job.reference.spec
    return (
        (manifest.name, manifest.version, manifest.source_sha256)
        == (job.spec.name, job.spec.version, job.source.digest)
        and all(getattr(theirs, key) == getattr(ours, key) for key in COMPARED_FIELDS)
        and (manifest.tokenizer and manifest.tokenizer.sha256)
        == (digest_of(job.tokenizer_file) if job.tokenizer else None)
        and (manifest.labels and manifest.labels.sha256)
        == (digest_of(job.labels_file) if job.labels else None)
    )


@contextlib.contextmanager
def staging(out: Path) -> Iterator[Path]:
    """Makes a hidden folder on the same disk, from which finished work is renamed into place."""
    is_new = not out.exists()
    try:
        out.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(prefix=".building-", dir=out))
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Choose another.") from error
    try:
        yield stage
    finally:
        shutil.rmtree(stage)
        if is_new and not any(out.iterdir()):
            out.rmdir()


def install(stage: Path, out: Path, job: Job, targets: Sequence[str]) -> None:
    """Moves the staged files into `out`.

    Artifacts of this release for other targets stay, and those of any other release are removed. If
    every target was refused, only the report is written.
    """
    entries = sorted(stage.iterdir())
    if artifacts_in(stage):
        (old := stage / ".old").mkdir()
        for name, manifest in artifacts_in(out).items():
            if name in targets or not belongs_to(manifest, job):
                (out / name).rename(old / name)
    for entry in entries:
        entry.replace(out / entry.name)
