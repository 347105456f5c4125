"""The artifacts on a device: `models/NAME/MANIFEST_HASH/`, each a release folder of one target.

Slots share no files, so damage to one release cannot reach its fallback.
"""

import shutil
from collections.abc import Collection
from pathlib import Path

from edgefleet_agent.shortage import is_shortage
from edgefleet_ota.agent_release import parse_any_manifest
from edgefleet_ota.errors import TamperedError
from edgefleet_ota.formats import digest_of
from edgefleet_ota.manifest import File, manifest_path, parse_manifest
from edgefleet_ota.messages import Installed
from edgefleet_ota.release import Artifact, verify_file


class Slots:
    def __init__(self, state_folder: Path) -> None:
        self._root = state_folder / "models"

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
        return all(is_intact(artifact.release, file) for file in artifact.manifest.files)

    def delete_all_but(self, name: str, keep: Collection[Installed]) -> None:
        kept = {self.downloads(name), *(self.folder(name, installed) for installed in keep)}
        for folder in set((self._root / name).glob("*")) - kept:
            shutil.rmtree(folder, ignore_errors=True)

    def has_files(self, name: str) -> bool:
        return any((self._root / name).glob("*"))

    def drop_downloads(self, name: str) -> None:
        shutil.rmtree(self.downloads(name), ignore_errors=True)


def is_intact(folder: Path, file: File) -> bool:
    """Whether a file matches its hash. A shortage raises, so that it is not taken for damage."""
    try:
        verify_file(folder, file)
    except (TamperedError, OSError) as error:
        if is_shortage(error):
            raise
        return False
    return True
