"""The manifest: everything about one artifact, and the hash of every file that it needs.

A manifest is signed as the bytes that the builder wrote, and is never encoded again.
"""

from typing import Annotated, Any, Final, Literal

import msgspec

from edgefleet_ota.formats import (
    CODE,
    FORMAT,
    NAME_PATTERN,
    PROGRAM,
    Count,
    Digest,
    Name,
    decode,
    encode_readably,
)
from edgefleet_ota.known_answers import KnownAnswers
from edgefleet_targets.pipeline_spec import PipelineSpec
from edgefleet_targets.profiles import Target
from edgefleet_targets.programs import MAIN, PYTHON, StepSpec

AGENT: Final = "edgefleet-agent"  # The name of the agent's own releases.
MAX_MANIFEST_BYTES = 4 * 2**20
MAX_FILE_BYTES = 16 * 2**30
MAX_PARTS, MAX_STEPS = 8, 32

# From the root of the release's folder. No segment starts with a dot, so none can leave it.
FilePath = Annotated[str, msgspec.Meta(pattern=rf"\A{NAME_PATTERN}(/{NAME_PATTERN}){{0,3}}\Z")]


class File(msgspec.Struct, frozen=True, omit_defaults=True):
    path: FilePath
    sha256: Digest
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_FILE_BYTES)]
    tensor_map: "File | None" = None  # A TensorMap. The server makes deltas with it.


class TensorSpan(msgspec.Struct, frozen=True):
    """Where one weight tensor's raw, little-endian elements lie in a model file."""

    name: str  # The same from one version of a model to the next.
    offset: Count
    length: Count  # In bytes.
    dtype: str  # As NumPy spells it.
    shape: tuple[int, ...]


class TensorMap(msgspec.Struct, frozen=True):
    tensors: tuple[TensorSpan, ...]
    format: int = FORMAT


class Scores(msgspec.Struct, frozen=True, kw_only=True):
    """An artifact's score and its source's, in points from 0 to 100."""

    metric: str
    score: float
    reference: float  # The source model's score.
    samples: int
    method: str  # How it was obtained: on that hardware, emulated, or on a stand-in CPU.
    labelled: bool = False  # Or else it is agreement with the source model.
    scenes: Count = 0  # If any, the model was made smaller for so many scenes, and suits no other.


class Shrunk(msgspec.Struct, frozen=True, kw_only=True):
    """How the model was made smaller than its source, before it was quantised."""

    changes: str
    sha256: Digest  # Of the smaller float model.
    source_size: tuple[int, int]  # Of the source's picture. `pipeline` has this model's tensors.
    trained_on: Count = 0  # How many of the calibration samples.


class Origin(msgspec.Struct, frozen=True, kw_only=True):
    """The model as the user gave it, before any export."""

    location: str  # An address on a hub or in a registry, or a file's name without its folder.
    kind: str
    sha256: Digest
    revision: str | None = None
    exporter: dict[str, str] = {}  # The versions of the packages that made ONNX of it.


class DataUsed(msgspec.Struct, frozen=True, omit_defaults=True):
    sha256: Digest  # Of the samples' own hashes and labels, in order.
    samples: Count
    source: str | None = None  # For samples from the field: what names exactly these in a spec.
    hidden: Count = 0  # Samples of which the device hid parts.


class Part(msgspec.Struct, frozen=True, kw_only=True):
    """One model of an artifact, with all that it takes to load, prove and compare it."""

    pipeline: PipelineSpec
    model_files: Annotated[tuple[File, ...], msgspec.Meta(min_length=1)]  # Load the first.
    # What a CPU runs where the model is compiled for an accelerator and runs nowhere else.
    stand_in_file: File | None = None
    labels: File | None = None  # UTF-8, one name a line.
    tokenizer: File | None = None
    known_answer_files: tuple[File, ...] = ()
    known_answers: KnownAnswers
    precision: Literal["int8", "mixed", "fp16", "fp32"]
    scores: Scores
    recorded_answers: File | None = None  # For the server, to compare it with other releases.
    source_sha256: Digest  # Of the ONNX or TFLite model that it was built from.
    origin: Origin | None = None
    shrunk: Shrunk | None = None
    data: dict[str, DataUsed] = {}  # By role: calibration, evaluation.
    # The range of each of the input's looks in the builder's data, but for rare values.
    usual_looks: tuple[tuple[float, float], ...] = ()
    recipe: dict[str, Any] = {}  # The builder's own record of how it made the artifact.

    def __post_init__(self) -> None:
        held = {file.path for file in self.known_answer_files}
        if any(case.file not in held for case in self.known_answers.cases):
            raise ValueError("a known answer names a file that is not listed")

    @property
    def own_files(self) -> tuple[File, ...]:
        optional = filter(None, (self.stand_in_file, self.labels, self.tokenizer))
        return (*self.model_files, *optional, *self.known_answer_files)


class Manifest(Part, frozen=True, kw_only=True):
    """Describes one artifact: its main part, and any other parts and steps.

    With steps, its own `precision`, `scores` and `recorded_answers` are those of the whole program.
    """

    format: int = FORMAT
    requires: tuple[str, ...] = ()
    name: Name
    version: Name
    target: Target
    parts: Annotated[dict[Name, Part], msgspec.Meta(max_length=MAX_PARTS)] = {}  # The others.
    steps: Annotated[tuple[StepSpec, ...], msgspec.Meta(max_length=MAX_STEPS)] = ()
    code: tuple[File, ...] = ()  # The user's Python. A step knows each file by its last segment.
    program_answers: KnownAnswers | None = None  # Through all the steps.
    tools: dict[str, str] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name == AGENT:
            raise ValueError(f"no model may be named {AGENT}")
        paths = [file.path for file in self.files]
        folders = {path[:at] for path in paths for at, letter in enumerate(path) if letter == "/"}
        if len({*paths, self.path}) != len(paths) + 1 or folders.intersection([*paths, self.path]):
            raise ValueError("two files share a path")
        if MAIN in self.parts or {MAIN, *self.parts} != {MAIN, *(it.part for it in self.steps)}:
            raise ValueError(f"each step needs its part, and each part but {MAIN} needs a step")
        if self.steps and PROGRAM not in self.requires:
            raise ValueError(f"a manifest with steps must require {PROGRAM!r}")
        if bool(self.steps) != bool(self.program_answers):
            raise ValueError("steps need known answers of their own")
        if {it.file for it in self.served_answers.cases} - {it.path for it in self.proof_files}:
            raise ValueError("a known answer names a file that is not listed")
        if (self.code or any(it.kind == PYTHON for it in self.steps)) and CODE not in self.requires:
            raise ValueError(f"a manifest with a Python step must require {CODE!r}")

    @property
    def served_answers(self) -> KnownAnswers:
        """The known answers of what callers get."""
        return self.program_answers or self.known_answers

    @property
    def all_parts(self) -> dict[str, Part]:
        return {MAIN: self, **self.parts}

    @property
    def model_bytes(self) -> int:
        """The size of all the models that a device loads."""
        return sum(file.size for part in self.all_parts.values() for file in part.model_files)

    @property
    def memory_bytes(self) -> int:
        """The least that its models take once they are loaded."""
        return max(self.model_bytes, self.target.needs.memory_bytes)

    @property
    def proof_files(self) -> set[File]:
        """The inputs of every part's known answers. Serving does not need them."""
        return {file for part in self.all_parts.values() for file in part.known_answer_files}

    @property
    def path(self) -> str:
        return manifest_path(self.target.name)

    @property
    def files(self) -> tuple[File, ...]:
        """The files that a device needs."""
        return (*(file for part in self.all_parts.values() for file in part.own_files), *self.code)

    @property
    def private_files(self) -> tuple[File, ...]:
        """The files that a device seals: the models and the code."""
        parts = self.all_parts.values()
        models = (file for part in parts for file in (*part.model_files, part.stand_in_file))
        return (*filter(None, models), *self.code)

    @property
    def published_files(self) -> tuple[File, ...]:
        """The files that the server needs."""
        recorded = (part.recorded_answers for part in self.all_parts.values())
        extras = (*(file.tensor_map for file in self.files), *recorded)
        return (*self.files, *filter(None, extras))


def scene_notice(scenes: int) -> str:
    where = "one scene" if scenes == 1 else f"{scenes} scenes"
    return (
        f"It was made smaller for {where}, and its score holds only there. Keep it to the devices "
        "that look at what its data shows. Its drift alert is tighter."
    )


def manifest_path(target: str) -> str:
    return f"{target}/manifest.json"


def encode_manifest(manifest: Manifest) -> bytes:
    fields = msgspec.to_builtins(manifest, str_keys=True)
    if not manifest.usual_looks:
        del fields["usual_looks"]
    if not manifest.shrunk:
        del fields["shrunk"], fields["scores"]["scenes"]
    if not manifest.steps:
        del fields["parts"], fields["steps"], fields["code"], fields["program_answers"]
    return encode_readably(fields)


def parse_manifest(data: bytes) -> Manifest:
    return decode(data, Manifest, "manifest")
