"""Decides which of a slot's files are sealed, converts them, and opens them for a worker."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from os import utime
from pathlib import Path
from typing import NamedTuple

from edgefleet_agent.shortage import TOO_MUCH_MEMORY
from edgefleet_agent.state.sealing import files
from edgefleet_agent.state.sealing.memory_folder import (
    NO_SHARED_MEMORY,
    MemoryFolders,
    filling,
    has_shared_memory,
    lack_of_room,
)
from edgefleet_agent.state.sealing.vault import LockedError, Vault
from edgefleet_ota.errors import RejectedError, TamperedError
from edgefleet_ota.formats import SEALED
from edgefleet_ota.manifest import File, Manifest
from edgefleet_ota.release import CACHE_FOLDER, Artifact


class NoRoomError(RejectedError):
    """It does not load, so that a release which is plain or smaller can serve."""

    code = TOO_MUCH_MEMORY


class Unsealing(NamedTuple):
    """A folder that is filled while its worker starts."""

    folder: Path
    work: "Future[dict[Path, int]]"

    def check(self) -> None:
        """Raises LockedError or TamperedError, once it is known that the folder stays unfilled."""
        if self.work.done():
            self.work.result()


class SealedModels:
    def __init__(self, state_folder: Path, vault: Vault, *, seals_all: bool = False) -> None:
        self.vault, self.seals_all = vault, seals_all
        self.memory = MemoryFolders(state_folder)
        self.conversions = 0

    @property
    def is_able(self) -> bool:
        return self.vault.is_sealing and self.vault.is_open and has_shared_memory()

    def is_wanted(self, manifest: Manifest) -> bool:
        return self.seals_all or SEALED in manifest.requires

    def key_for_new_files(self) -> bytes:
        if not self.vault.is_wanted:
            raise LockedError("The model must be sealed, and agent.toml has seal = false.")
        if not self.vault.is_open:
            raise LockedError(f"The model must be sealed. {self.vault.reason}")
        if not has_shared_memory():
            raise LockedError(NO_SHARED_MEMORY)
        return self.vault.key

    def sealed_files(self, artifact: Artifact) -> set[File]:
        found = artifact.manifest.private_files
        return {it for it in found if files.is_sealed(artifact.release / it.path)}

    def needs_memory(self, artifact: Artifact) -> bool:
        """Whether it is loaded from a copy in memory. So is one that may be sealed meanwhile."""
        is_due = self.is_wanted(artifact.manifest) and self.vault.tpm.is_present
        may_be_sealed = is_due and not lack_of_room(_private_bytes(artifact), ever=True)
        return may_be_sealed or bool(self.sealed_files(artifact))

    def convert(self, artifact: Artifact) -> None:
        """Brings a slot into the form that is wanted. A damaged file is left to its repair."""
        sealed = self.is_wanted(artifact.manifest)
        if sealed and (lack := lack_of_room(_private_bytes(artifact), ever=True)):
            raise OSError(lack)  # Sealed, it would never load again.
        engines = [(it, "") for it in (artifact.release / CACHE_FOLDER).rglob("*")]
        own = [(artifact.release / it.path, it.sha256) for it in artifact.manifest.private_files]
        try:
            for path, sha256 in (*engines, *own):
                with suppress(TamperedError):
                    files.convert(path, self.vault, sealed=sealed, sha256=sha256)
        finally:
            self.conversions += 1

    @contextmanager
    def opened(self, artifact: Artifact) -> Iterator[Unsealing | None]:
        """Begins to decrypt its models and engines into memory, or yields None if it need not.

        The engines that were compiled meanwhile are stored sealed, if the block succeeds.
        """
        if not self.needs_memory(artifact):
            yield None
            return
        if lack := lack_of_room(_private_bytes(artifact)):
            raise NoRoomError(lack)
        with (
            self.memory.borrow(artifact.release.name) as (folder, is_usual),
            filling(folder) as release,
            ThreadPoolExecutor(1, "unseal") as pool,
        ):
            work = pool.submit(self._fill, artifact, folder, release)
            yield Unsealing(folder, work)
            before, engines = work.result(), folder / CACHE_FOLDER
            with suppress(TamperedError, OSError):
                if is_usual and (after := _listing(engines)) != before:
                    self._store(engines, after, artifact.release / CACHE_FOLDER)

    def _fill(
        self, artifact: Artifact, folder: Path, release: Callable[[], None]
    ) -> dict[Path, int]:
        """Returns the listing of the engines. If it fails, the worker never gets to the folder."""
        if self.sealed_files(artifact):
            self.vault.wait()
        for file in artifact.manifest.private_files:
            self._copy(artifact.release / file.path, folder / file.path, file.sha256)
        stored, engines = artifact.release / CACHE_FOLDER, folder / CACHE_FOLDER
        with suppress(TamperedError, OSError):  # It compiles again.
            for path in _listing(stored):
                self._copy(stored / path, engines / path)
        listing = _listing(engines)
        release()
        return listing

    def _copy(self, source: Path, path: Path, sha256: str = "") -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as out:
            out.writelines(files.plain_blocks(source, self.vault, sha256))
        utime(path, (0, 0))  # OpenVINO goes by that too.

    def _store(self, engines: Path, paths: Iterable[Path], stored: Path) -> None:
        key = self.vault.key
        shutil.rmtree(stored, ignore_errors=True)
        for path in paths:
            files.write(stored / path, files.plain_blocks(engines / path, self.vault), key)


def _listing(folder: Path) -> dict[Path, int]:
    """Its files, with the time of each one's last change."""
    found = filter(Path.is_file, folder.rglob("*"))
    return {it.relative_to(folder): it.stat().st_mtime_ns for it in found}


def _private_bytes(artifact: Artifact) -> int:
    return sum(it.size for it in artifact.manifest.private_files)
