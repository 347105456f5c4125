"""Writes a release into its folder. The builder replaces only what a build wrote there."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.formats import SEALED
from edgefleet_ota.manifest import Manifest, encode_manifest, manifest_path, parse_manifest
from edgefleet_ota.release import RESERVE_FOLDER

COMPARED_FIELDS = ("task", "image", "text", "chat", "speech", "output")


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


def _identity(manifest: Manifest) -> object:
    """What all the artifacts of one release have in common, whatever their targets."""
    models = {
        name: (
            part.source_sha256,
            [getattr(part.pipeline, key) for key in COMPARED_FIELDS],
            [file and file.sha256 for file in (part.tokenizer, part.labels)],
        )
        for name, part in manifest.all_parts.items()
    }
    code = [it.sha256 for it in manifest.code]
    return (
        manifest.name,
        manifest.version,
        models,
        manifest.steps,
        code,
        SEALED in manifest.requires,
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


def require_sealing(stage: Path) -> None:
    """Has every staged artifact ask for a device that seals it. No cache depends on that."""
    for it in artifacts_in(stage).values():
        sealed = msgspec.structs.replace(it, requires=(*it.requires, SEALED))
        (stage / it.path).write_bytes(encode_manifest(sealed))


def install(stage: Path, out: Path, targets: Sequence[str], *, keeps_reserve: bool = False) -> None:
    """Moves the staged files into `out`.

    Artifacts of this release for other targets stay, and those of any other release are removed. If
    every target was refused, only the report is written.
    """
    entries = sorted(stage.iterdir())
    if new := next(iter(artifacts_in(stage).values()), None):
        (old := stage / ".old").mkdir()
        for name, manifest in artifacts_in(out).items():
            if name in targets or _identity(manifest) != _identity(new):
                (out / name).rename(old / name)
        kept = map(_identity, artifacts_in(out / RESERVE_FOLDER).values())
        is_outdated = (stage / RESERVE_FOLDER).exists() or _identity(new) not in kept
        if (is_outdated or not keeps_reserve) and (out / RESERVE_FOLDER).exists():
            (out / RESERVE_FOLDER).rename(old / RESERVE_FOLDER)
    for entry in entries:
        entry.replace(out / entry.name)
