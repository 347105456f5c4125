"""A release as a folder: `TARGET/manifest.json` for each artifact, and the files that they name.

The builder writes such a folder, and a device keeps one for each artifact that it holds.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from edgefleet_common.errors import InputError
from edgefleet_ota.agent_release import AnyManifest, parse_any_manifest, target_of
from edgefleet_ota.errors import CodeNotAllowedError, MalformedError, TamperedError
from edgefleet_ota.formats import digest_of, digest_of_file
from edgefleet_ota.known_answers import KnownAnswerCheck
from edgefleet_ota.manifest import File, Manifest, manifest_path
from edgefleet_targets.pipeline_spec import Execution
from edgefleet_targets.profiles import RESERVE
from edgefleet_targets.programs import MAIN, Program

if TYPE_CHECKING:
    from edgefleet_targets.pipeline import Pipeline


RESERVE_FOLDER = ".reserve"  # A release folder of its own, with the one target `RESERVE`.
CACHE_FOLDER = ".cache"  # On a device, for compiled engines.


@dataclass(frozen=True)
class Artifact:
    release: Path
    manifest: Manifest
    unsealed: Path | None = None  # Has the plain `private_files`, if `release` has them sealed.

    @property
    def private_folder(self) -> Path:
        return self.unsealed or self.release

    def verify(self) -> None:
        for file in self.manifest.files:
            verify_file(self.release, file)

    def open(
        self,
        *,
        on_cpu: bool,
        threads: int = 0,
        cache: Path | None = None,
        part: str = MAIN,
        spin: bool = True,
    ) -> tuple["Pipeline", Execution]:
        """Loads one of its models."""
        from edgefleet_targets.pipeline import Pipeline, open_runtime  # With it comes NumPy.

        target, chosen = self.manifest.target, self.manifest.all_parts[part]
        model = (on_cpu and chosen.stand_in_file) or chosen.model_files[0]
        if chosen.pipeline.chat:
            from edgefleet_targets.chat.pipeline import open_chat

            path = self.private_folder / model.path
            return open_chat(target, path, chosen.pipeline, on_cpu=on_cpu, threads=threads)
        if chosen.pipeline.speech and chosen.tokenizer:
            from edgefleet_targets.speech.pipeline import open_speech

            words = self.release / chosen.tokenizer.path
            models = [self.private_folder / it.path for it in chosen.model_files]
            return open_speech(
                target, models, words, chosen.pipeline, on_cpu=on_cpu, threads=threads
            )
        if cache:  # A runtime's own key may ignore the weights.
            cache /= digest_of("".join(file.sha256 for file in chosen.model_files).encode())
        runtime, execution = open_runtime(
            target,
            self.private_folder / model.path,
            on_cpu=on_cpu,
            threads=threads,
            cache=cache,
            spin=spin,
        )
        tokenizer = self.release / chosen.tokenizer.path if chosen.tokenizer else None
        return Pipeline(chosen.pipeline, self.labels(part), runtime, tokenizer), execution

    def open_program(
        self, *, on_cpu: bool, threads: int = 0, cache: Path | None = None, allow_code: bool = False
    ) -> tuple[Program, Execution]:
        """Loads all of its models, and runs its Python files.

        They share a processor, but an accelerator that holds one model gets only the main one.
        """
        if self.manifest.code and not allow_code:
            raise CodeNotAllowedError(f"{self.manifest.name} holds Python code, which may not run.")
        spin = not self.manifest.parts  # One model's idle threads would take the next one's cores.
        others_on_cpu = on_cpu or bool(self.manifest.target.exclusive_accelerator)
        load = partial(self.open, threads=threads, cache=cache, spin=spin)
        opened = {
            part: load(on_cpu=on_cpu if part == MAIN else others_on_cpu, part=part)
            for part in self.manifest.all_parts
        }
        parts = {part: pipeline for part, (pipeline, _) in opened.items()}
        return Program(parts, self.manifest.steps, self._load_code()), opened[MAIN][1]

    def _load_code(self) -> dict[str, ModuleType]:
        if not self.manifest.code:
            return {}
        from edgefleet_targets.programs.python import load_code

        folder = self.private_folder
        for file in self.manifest.code:
            verify_file(folder, file)
        return {Path(it.path).name: load_code(folder / it.path) for it in self.manifest.code}

    def prove(self, program: Program) -> list[KnownAnswerCheck]:
        """Checks each model's known answers, and then those of the whole program."""
        checks = [
            KnownAnswerCheck.of_model(part.known_answers, program.parts[name], self.release)
            for name, part in self.manifest.all_parts.items()
        ]
        if known := self.manifest.program_answers:
            checks.append(KnownAnswerCheck.of_program(known, program, self.release))
        return checks

    def known_input(self) -> bytes:
        return (self.release / self.manifest.served_answers.cases[0].file).read_bytes()

    def labels(self, part: str = MAIN) -> list[str]:
        file = self.manifest.all_parts[part].labels
        return (self.release / file.path).read_text("utf-8").splitlines() if file else []


def read_release(folder: Path) -> dict[str, Artifact]:
    """The artifacts of a model's release, by target."""
    artifacts = {}
    for target, manifest in read_manifests(folder).items():
        if not isinstance(manifest, Manifest):
            raise InputError(f"{folder} holds a release of the agent, not of a model.")
        artifacts[target] = Artifact(folder, manifest)
    return artifacts


def read_manifests(folder: Path) -> dict[str, AnyManifest]:
    """Reads the manifests of a model's release or the agent's, by target."""
    manifests = {}
    for path in sorted(folder.glob(manifest_path("*"))):
        try:
            manifest = parse_any_manifest(path.read_bytes())
        except MalformedError as error:
            raise InputError(f"{path}: {error} Build the release again.") from error
        if path == folder / manifest.path:
            manifests[target_of(manifest)] = manifest
    if not manifests:
        raise InputError(f"{folder} holds no release. Make one with `edgefleet build`.")
    if len({(it.name, it.version) for it in manifests.values()}) > 1:
        raise InputError(
            f"{folder} mixes artifacts of different releases. Build into a new folder."
        )
    return manifests


def read_reserve(folder: Path, of: AnyManifest) -> Manifest | None:
    """The manifest of a release's reserve, if it has one. `of` is another of the release's."""
    if not (folder / RESERVE_FOLDER / manifest_path(RESERVE)).exists():
        return None
    found = read_release(folder / RESERVE_FOLDER)[RESERVE].manifest
    same = isinstance(of, Manifest) and found.source_sha256 == of.source_sha256
    return found if same and (found.name, found.version) == (of.name, of.version) else None


def describe_file(release: Path, path: str) -> File:
    return File(path, digest_of_file(release / path), (release / path).stat().st_size)


def verify_file(release: Path, file: File) -> None:
    path = release / file.path
    if not path.is_file() or digest_of_file(path) != file.sha256:
        raise TamperedError(f"{file.path} is missing, or differs from the hash in its manifest.")
