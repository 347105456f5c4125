"""Fills a slot with one artifact: checks its signature, then fetches only what the device lacks."""

import errno
import logging
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from edgefleet_agent.state.identity import Keystore
from edgefleet_agent.state.slots import Slots, is_intact
from edgefleet_common.durable import move_durably, replacing, write_durably
from edgefleet_ota.delta.layout import SMALLEST_FOR_A_DELTA, Offer
from edgefleet_ota.errors import (
    MalformedError,
    NotFoundError,
    RejectedError,
    TamperedError,
    UntrustedError,
)
from edgefleet_ota.formats import decode, digest_of, digest_of_file
from edgefleet_ota.manifest import MAX_MANIFEST_BYTES, File, manifest_path
from edgefleet_ota.messages import Installed
from edgefleet_ota.transfer import names
from edgefleet_ota.transfer.download import download
from edgefleet_ota.transfer.source import CHUNK_BYTES, Source, read_all
from edgefleet_ota.trust.client import Trust, refresh_root, refresh_targets
from edgefleet_ota.trust.fleet import target_path

log = logging.getLogger(__name__)

SPARE_DISK_BYTES = 4 * 2**20  # For the journal and telemetry.
FILES_AT_ONCE = 4
_APPLYING = threading.Lock()  # One delta at a time, to bound the memory.


@dataclass(frozen=True)
class UpdateSource:
    """Where an update comes from: the server, or an offline bundle."""

    objects: Source
    now: Callable[[Trust, Source], int]  # The signed time at which metadata must be valid.
    is_a_bundle: bool = False


@dataclass(frozen=True)
class Fetcher:
    slots: Slots
    keystore: Keystore
    name: str
    held: Sequence[Installed]  # Verified when they were installed, so they need no network.
    source: UpdateSource
    on_replay: Callable[[str], None]

    def fetch(self, installed: Installed) -> None:
        if installed not in self.held:
            self._check_signature(installed)
        folder = self.slots.folder(self.name, installed)
        missing = [file for file in self._manifest_files(installed) if not is_intact(folder, file)]
        self._check_room(folder, missing)
        by_hash: dict[str, list[File]] = {}
        for file in sorted(missing, key=lambda it: -it.size):
            by_hash.setdefault(file.sha256, []).append(file)
        # Side by side, because each of the many small files costs a round trip or two.
        with ThreadPoolExecutor(FILES_AT_ONCE, "fetch") as pool:
            list(pool.map(partial(self._fetch_identical, folder, installed), by_hash.values()))

    def _fetch_identical(self, folder: Path, installed: Installed, files: list[File]) -> None:
        first, *others = (folder / file.path for file in files)
        self._fetch_file(files[0], first, installed)
        for path in others:
            _copy(first, path)

    def _check_signature(self, installed: Installed) -> None:
        source = self.source.objects
        self.keystore.update_trust(lambda trust: refresh_root(trust, source))
        older: list[str] = []
        try:
            trust = self.keystore.update_trust(
                lambda it: refresh_targets(it, source, self.source.now(it, source), older.append)
            )
        except NotFoundError as error:
            if older and self.source.is_a_bundle:
                raise UntrustedError(
                    "This device has begun to read newer metadata than the bundle's. "
                    "Export the bundle again."
                ) from error
            raise
        finally:
            if older and not self.source.is_a_bundle:  # A bundle is as old as its journey.
                self.on_replay(older[0])
        path = target_path(self.name, installed.version, installed.target)
        trust.signed_manifest(path, installed.manifest)

    def _manifest_files(self, installed: Installed) -> tuple[File, ...]:
        with suppress(TamperedError):
            return self.slots.files(self.name, installed)
        data = read_all(self.source.objects, names.file(installed.manifest), MAX_MANIFEST_BYTES)
        if digest_of(data) != installed.manifest:
            raise TamperedError("The manifest differs from its signed hash.")
        write_durably(
            self.slots.folder(self.name, installed) / manifest_path(installed.target), data
        )
        return self.slots.files(self.name, installed)

    def _check_room(self, folder: Path, missing: list[File]) -> None:
        begun = sum(path.stat().st_size for path in self.slots.downloads(self.name).glob("*.part"))
        needed = sum(file.size for file in missing) + SPARE_DISK_BYTES - begun
        if missing and needed > (free := shutil.disk_usage(folder).free):
            message = (
                f"The update needs {needed / 1e6:.0f} MB of disk, and {free / 1e6:.0f} MB is free"
            )
            raise OSError(errno.ENOSPC, message)

    def _fetch_file(self, file: File, path: Path, installed: Installed) -> None:
        base = self._most_similar(file, installed)
        if base and base[1].sha256 == file.sha256:
            _copy(base[0], path)
        elif not self._fetch_delta(file, path, base):
            try:
                whole = self._download(file.sha256, file.size)
            except TamperedError as error:
                raise TamperedError(f"{file.path} was refused. {error}") from error
            move_durably(whole, path)

    def _most_similar(self, file: File, installed: Installed) -> tuple[Path, File] | None:
        """The best base for a delta: an intact file with the same bytes, path, or at least name."""
        found = []
        for other in self.held:
            with suppress(TamperedError, RejectedError):
                folder = self.slots.folder(self.name, other)
                for own in self.slots.files(self.name, other) if other != installed else ():
                    same_name = PurePosixPath(own.path).name == PurePosixPath(file.path).name
                    likeness = (own.sha256 == file.sha256, own.path == file.path, same_name)
                    if any(likeness):
                        found.append((likeness, folder, own))
        found.sort(key=lambda candidate: candidate[0], reverse=True)
        return next(((at / own.path, own) for _, at, own in found if is_intact(at, own)), None)

    def _fetch_delta(self, file: File, path: Path, base: tuple[Path, File] | None) -> bool:
        """Make the file from a delta. False if there is none that is smaller and works."""
        begun_whole = (self.slots.downloads(self.name) / f"{file.sha256}.part").exists()
        if file.size < SMALLEST_FOR_A_DELTA or begun_whole:
            return False
        try:
            name = names.delta(file.sha256, base[1].sha256 if base else None)
            offer = decode(read_all(self.source.objects, name, CHUNK_BYTES), Offer, "offer")
            if offer.size >= file.size:
                return False
            delta = self._download(offer.sha256, offer.size)
            _apply_delta(delta, base[0] if base else None, file, path)
        except NotFoundError:
            return False
        except (TamperedError, MalformedError) as error:
            log.warning("Fetching all of %s, because its delta failed: %s", file.path, error)
            return False
        delta.unlink()
        return True

    def _download(self, sha256: str, size: int) -> Path:
        return download(self.source.objects, sha256, size, self.slots.downloads(self.name))


def _copy(source: Path, path: Path) -> None:
    with source.open("rb") as file, replacing(path) as out:
        shutil.copyfileobj(file, out)


def _apply_delta(delta: Path, old: Path | None, file: File, path: Path) -> None:
    command = [
        sys.executable,
        "-m",
        "edgefleet_ota.delta",
        str(file.size),
        *([str(old)] if old else []),
    ]
    with _APPLYING, replacing(path) as out, delta.open("rb") as source:
        done = subprocess.run(command, stdin=source, stdout=out, stderr=subprocess.PIPE, cwd="/")
        if done.returncode:
            raise TamperedError(done.stderr.decode(errors="replace").strip()[-300:])
        if digest_of_file(Path(f"/dev/fd/{out.fileno()}")) != file.sha256:
            raise TamperedError("Its result differs from the signed hash.")
