"""The build cache, which keeps each result under the digest of all its inputs.

The cache only ever saves time. A damaged entry is built again, and a full disk loses nothing.
"""

import contextlib
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec

import edgefleet_ota
import edgefleet_targets
from edgefleet_builder.artifact import tool_versions
from edgefleet_builder.cache_folder import cache_folder, prune
from edgefleet_builder.job import Job
from edgefleet_ota.formats import digest_of, digest_of_file
from edgefleet_targets.probe import probe_cpu

T = TypeVar("T")

CHECKSUMS = "seal.json"


class BuildCache:
    def __init__(self, job: Job) -> None:
        self._folder = cache_folder() / "builds"
        hardware = probe_cpu()
        self._inputs = (
            job.source.digest,
            job.reference.spec,
            job.original and (job.original.source.digest, job.original.reference.spec),
            (job.labels, digest_of(job.tokenizer_file)),
            [data and data.digest for data in (job.calibration, job.evaluation)],
            job.keeps_answers,
            (job.metric.name, job.spec.data.label_offset, job.spec.budget, job.spec.known_answers),
            (tool_versions(), code_digest(), hardware.cpu_model, hardware.cpu_features),
        )

    def restore(self, what: object, kind: type[T], files: Path | None = None) -> T | None:
        """Returns the stored result and copies its files to `files`, or returns None."""
        entry = self._entry(what)
        try:
            if msgspec.json.decode((entry / CHECKSUMS).read_bytes()) != _digests(entry):
                return None
            result = msgspec.json.decode((entry / "result.json").read_bytes(), type=kind)
            if files and (entry / "files").is_dir():
                shutil.copytree(entry / "files", files)
        except (OSError, msgspec.MsgspecError):
            if files:
                shutil.rmtree(files, ignore_errors=True)
            return None
        with contextlib.suppress(OSError):
            entry.touch()
        return result

    def store(self, what: object, result: object, files: Path | None = None) -> None:
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=self._folder) as temporary:
                (draft := Path(temporary) / "entry").mkdir()
                (draft / "result.json").write_bytes(msgspec.json.encode(result))
                if files and files.is_dir():
                    shutil.copytree(files, draft / "files")
                (draft / CHECKSUMS).write_bytes(msgspec.json.encode(_digests(draft)))
                shutil.rmtree(self._entry(what), ignore_errors=True)
                draft.rename(self._entry(what))
            prune(self._folder)

    def _entry(self, what: object) -> Path:
        key = msgspec.json.encode((self._inputs, what), order="deterministic")
        return self._folder / digest_of(key)


def _digests(folder: Path) -> dict[str, str]:
    files = (path for path in folder.rglob("*") if path.is_file() and path != folder / CHECKSUMS)
    return {str(path.relative_to(folder)): digest_of_file(path) for path in files}


@cache
def code_digest() -> str:
    """Returns a digest of the code, because a checkout changes without a new version number."""
    packages = [
        Path(file).parent for file in (__file__, edgefleet_targets.__file__, edgefleet_ota.__file__)
    ]
    files = sorted(path for package in packages for path in package.rglob("*.py"))
    return digest_of(b"".join(path.read_bytes() for path in files))
