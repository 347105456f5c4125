"""The artifacts on a device: `models/NAME/MANIFEST_HASH/`, each a release folder of one target.

Slots share no files, so damage to one release cannot reach its fallback.
"""

import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from edgefleet_agent.shortage import is_shortage
from edgefleet_agent.state.intact import is_intact
from edgefleet_agent.state.sealing import files
from edgefleet_agent.state.sealing.models import SealedModels
from edgefleet_agent.state.sealing.vault import Vault
from edgefleet_ota.agent_release import parse_any_manifest
from edgefleet_ota.errors import RejectedError, TamperedError
from edgefleet_ota.formats import digest_of
from edgefleet_ota.manifest import File, manifest_path, parse_manifest
from edgefleet_ota.messages import Installed
from edgefleet_ota.release import CACHE_FOLDER, Artifact


class Slots:
    def __init__(self, state_folder: Path, sealed: SealedModels | None = None) -> None:
        self._root = state_folder / "models"
        self.sealed = sealed or SealedModels(state_folder, Vault(state_folder))
        self.conversion_faults: dict[str, str] = {}  # By model.

    def folder(self, name: str, installed: Installed) -> Path:
        return self._root / name / installed.manifest

    def downloads(self, name: str) -> Path:
        return self._root / name / "downloads"

    def artifact(self, name: str, installed: Installed) -> Artifact:
        """A slot's artifact, with its manifest checked, but not yet its files."""
        manifest = parse_manifest(self._read_manifest(name, installed))
        return Artifact(self.folder(name, installed), manifest)

    def files(self, name: str, installed: Installed) -> tuple[File, ...]:
        """The files that a slot's manifest lists, whether it is a model's or the agent's."""
        return parse_any_manifest(self._read_manifest(name, installed)).files

    def _read_manifest(self, name: str, installed: Installed) -> bytes:
        try:
            data = (self.folder(name, installed) / manifest_path(installed.target)).read_bytes()
        except OSError as error:
            if is_shortage(error):
                raise
            data = b""
        if digest_of(data) != installed.manifest:
            raise TamperedError(f"The manifest of {name}:{installed.version} is damaged.")
        return data

    def check_description(self, name: str, installed: Installed) -> None:
        """Raises TamperedError unless its manifest and labels are intact."""
        artifact = self.artifact(name, installed)
        labels = filter(None, (it.labels for it in artifact.manifest.all_parts.values()))
        if not all(is_intact(artifact.release, it) for it in labels):
            raise TamperedError(f"The labels of {name}:{installed.version} are damaged.")

    def is_whole(self, name: str, installed: Installed) -> bool:
        try:
            artifact = self.artifact(name, installed)
        except TamperedError:
            return False
        return all(self.is_intact(artifact.release, file) for file in artifact.manifest.files)

    def is_intact(self, folder: Path, file: File) -> bool:
        """For a file of either form. A missing key raises, so that it is not taken for damage."""
        if not files.is_sealed(path := folder / file.path):
            return is_intact(folder, file)
        if not self.sealed.vault.has_key:  # An enrolment gave it up.
            return False
        try:
            return (
                sum(map(len, files.plain_blocks(path, self.sealed.vault, file.sha256))) == file.size
            )
        except TamperedError:
            return False

    def convert(self, name: str, held: Collection[Installed]) -> bool:
        """Seals a model's slots, or makes them plain again. False if the disk refused."""
        try:
            for installed in held:
                with suppress(TamperedError, RejectedError):
                    self.sealed.convert(self.artifact(name, installed))
        except OSError as error:
            self.conversion_faults = self.conversion_faults | {name: f"{name} waits. {error}"}
            return False
        self.conversion_faults = {k: it for k, it in self.conversion_faults.items() if k != name}
        return True

    def has_sealed_models(self) -> bool:
        """Engines do not count, since they can be compiled again."""
        paths = (it.relative_to(self._root) for it in self._root.rglob("[!.]*") if it.is_file())
        return any(files.is_sealed(self._root / it) for it in paths if CACHE_FOLDER not in it.parts)

    def delete_all_but(self, name: str, keep: Collection[Installed]) -> None:
        kept = {self.downloads(name), *(self.folder(name, installed) for installed in keep)}
        for folder in set((self._root / name).glob("*")) - kept:
            shutil.rmtree(folder, ignore_errors=True)

    def has_files(self, name: str) -> bool:
        return any((self._root / name).glob("*"))

    def drop_downloads(self, name: str) -> None:
        shutil.rmtree(self.downloads(name), ignore_errors=True)
