"""Fills a slot with one artifact: checks its signature, then fetches only what the device lacks."""

import errno
import logging
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path, PurePosixPath

from edgefleet_agent.state.identity import Keystore
from edgefleet_agent.state.sealing import files as sealing
from edgefleet_agent.state.sealing.download import SealedDownload
from edgefleet_agent.state.slots import Slots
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
from edgefleet_ota.manifest import AGENT, MAX_MANIFEST_BYTES, File, manifest_path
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
        listed = self._manifest_files(installed)
        missing = [file for file in listed if not self.slots.is_intact(folder, file)]
        keys = self._keys(installed, missing)
        self._check_room(folder, missing, spare=sum(it.size for it in keys))
        by_hash: dict[str, list[File]] = {}
        for file in sorted(missing, key=lambda it: -it.size):
            by_hash.setdefault(file.sha256, []).append(file)
        # Side by side, because each of the many small files costs a round trip or two.
        with ThreadPoolExecutor(FILES_AT_ONCE, "fetch") as pool:
            list(pool.map(partial(self._fetch_identical, installed, keys), by_hash.values()))

    def _keys(self, installed: Installed, missing: list[File]) -> dict[File, bytes]:
        """The key for each file that must be sealed."""
        if self.name == AGENT:
            return {}
        manifest, sealed = self.slots.artifact(self.name, installed).manifest, self.slots.sealed
        private = manifest.private_files if sealed.is_wanted(manifest) else ()
        return {it: sealed.key_for_new_files() for it in missing if it in private}

    def _fetch_identical(
        self, installed: Installed, keys: dict[File, bytes], files: list[File]
    ) -> None:
        folder, (first, *others) = self.slots.folder(self.name, installed), files
        self._fetch_file(first, folder / first.path, installed, keys.get(first))
        for file in others:
            self._copy(folder / first.path, folder / file.path, file, keys.get(file))

    def _copy(self, source: Path, path: Path, file: File, key: bytes | None) -> None:
        blocks = sealing.plain_blocks(source, self.slots.sealed.vault, file.sha256)
        sealing.write(path, blocks, key, file.sha256)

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

    def _check_room(self, folder: Path, missing: list[File], spare: int) -> None:
        """A sealed file is written once more when it is whole, and needs `spare` room for that."""
        begun = sum(path.stat().st_size for path in self.slots.downloads(self.name).glob("*.part"))
        needed = sum(file.size for file in missing) + spare + SPARE_DISK_BYTES - begun
        if missing and needed > (free := shutil.disk_usage(folder).free):
            message = (
                f"The update needs {needed / 1e6:.0f} MB of disk, and {free / 1e6:.0f} MB is free"
            )
            raise OSError(errno.ENOSPC, message)

    def _fetch_file(self, file: File, path: Path, installed: Installed, key: bytes | None) -> None:
        base = self._most_similar(file, installed)
        if base and base[1].sha256 == file.sha256:
            self._copy(base[0], path, file, key)
        elif not self._fetch_delta(file, path, base, key):
            try:
                self._fetch_whole(file, path, key)
            except TamperedError as error:
                raise TamperedError(f"{file.path} was refused. {error}") from error

    def _fetch_whole(self, file: File, path: Path, key: bytes | None) -> None:
        if key is None:
            move_durably(self._download(file.sha256, file.size), path)
            return
        whole = self._download_sealed(file.sha256, file.size, key)
        sealing.write(path, whole.blocks(), key, file.sha256)
        whole.path.unlink()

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
        intact = ((at / own.path, own) for _, at, own in found if self.slots.is_intact(at, own))
        return next(intact, None)

    def _fetch_delta(
        self, file: File, path: Path, base: tuple[Path, File] | None, key: bytes | None
    ) -> bool:
        """Make the file from a delta. False if there is none that is smaller and works."""
        begun_whole = any(self.slots.downloads(self.name).glob(f"{file.sha256}*.part"))
        if file.size < SMALLEST_FOR_A_DELTA or begun_whole:
            return False
        try:
            name = names.delta(file.sha256, base[1].sha256 if base else None)
            offer = decode(read_all(self.source.objects, name, CHUNK_BYTES), Offer, "offer")
            if offer.size >= file.size:
                return False
            self._follow(offer, base[0] if base else None, file, path, sealed=key is not None)
        except NotFoundError:
            return False
        except (TamperedError, MalformedError) as error:
            log.warning("Fetching all of %s, because its delta failed: %s", file.path, error)
            return False
        return True

    def _follow(
        self, offer: Offer, old: Path | None, file: File, path: Path, *, sealed: bool
    ) -> None:
        if sealed or (old and sealing.is_sealed(old)):
            key, form = self.slots.sealed.vault.key, "sealed" if sealed else "plain"
            delta = self._download_sealed(offer.sha256, offer.size, key)
            words = [file.size, file.sha256, form, delta.path.parent, *filter(None, [old])]
            _apply_sealed_delta(chain([key], delta.blocks()), words, path)
            delta.path.unlink()
        else:
            _apply_delta(plain := self._download(offer.sha256, offer.size), old, file, path)
            plain.unlink()

    def _download(self, sha256: str, size: int) -> Path:
        return download(self.source.objects, sha256, size, self.slots.downloads(self.name))

    def _download_sealed(self, sha256: str, size: int, key: bytes) -> SealedDownload:
        folder = self.slots.downloads(self.name)
        (folder / f"{sha256}.part").unlink(missing_ok=True)  # Begun before `seal_models` was set.
        (sealed := SealedDownload(folder, sha256, key)).complete(self.source.objects, size)
        return sealed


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


def _apply_sealed_delta(given: Iterable[bytes], words: Sequence[object], path: Path) -> None:
    command = [sys.executable, "-m", "edgefleet_agent.state.sealing.delta_main", *map(str, words)]
    pipe = subprocess.PIPE
    with (
        _APPLYING,
        replacing(path) as out,
        subprocess.Popen(command, stdin=pipe, stdout=out, stderr=pipe, cwd="/") as process,
    ):
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.writelines(given)
        errors = process.communicate()[1]
        if process.returncode:
            raise TamperedError(errors.decode(errors="replace").strip()[-300:])
