"""Reads the spec, which is the user's `model.toml`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from edgefleet_common.errors import InputError
from edgefleet_common.toml import convert_table, read_toml, suggestion
from edgefleet_common.units import parse_seconds
from edgefleet_ota.formats import NAME_PATTERN, NAME_RULE
from edgefleet_ota.manifest import AGENT
from edgefleet_targets.chat.spec import GENERATION, Concurrency, Context, Sampling
from edgefleet_targets.pipeline_spec import Side
from edgefleet_targets.speech.spec import TRANSCRIPTION, Prompt
from edgefleet_targets.tasks import TASKS

FORMAT = 1
LONGEST_SHRINK_DAYS = 7
UNSET = "?"  # What `init` writes under `[input]` where it cannot tell.

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Check = Literal[
    "constant-outputs", "score-range", "no-detections", "low-score", "decoder", "other-processing",
    "unnamed-class", "template", "tokenizer", "endless", "repetition",
]  # fmt: skip


class Output(msgspec.Struct, frozen=True):
    tensors: tuple[str, ...] = ()  # The outputs that are read, where the model does not show which.
    decoder: str | None = None
    score_threshold: Annotated[float, msgspec.Meta(ge=0, lt=1)] | None = None  # The task's own.
    iou_threshold: Share = 0.45
    max_detections: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 300
    top_k: Annotated[int, msgspec.Meta(ge=1, le=100)] = 5
    softmax: bool | None = None  # Found from the model's graph, unless given.
    multi_label: bool | None = None  # Likewise.
    pooling: Literal["mean", "cls"] | None = None
    options: dict[str, Any] = {}  # Checked by the task.


class Text(msgspec.Struct, frozen=True):
    tokenizer: str | None = None
    max_length: Annotated[int, msgspec.Meta(ge=4, le=32_768)] | None = None


class Generation(Sampling, frozen=True, kw_only=True):
    context: Context | None = None
    concurrency: Concurrency = 1
    system: str | None = None
    template: str | None = None  # A file, in place of the model's own.


class Transcription(msgspec.Struct, frozen=True):
    language: str | None = None
    prompt: Prompt | None = None


class Data(msgspec.Struct, frozen=True):
    calibration: str | None = None
    evaluation: str | None = None
    images: str | None = None
    label_offset: int = 0
    target: str | tuple[str, ...] | None = None  # The columns of a table with the true answers.

    @property
    def targets(self) -> tuple[str, ...]:
        return (self.target,) if isinstance(self.target, str) else self.target or ()


class Budget(msgspec.Struct, frozen=True):
    max_drop: Annotated[float, msgspec.Meta(ge=0, le=100)] = 1.0
    min_agreement: Share = 0.95
    min_speedup: Annotated[float, msgspec.Meta(ge=1, le=1000)] | None = None  # Over the source.


class Shrink(msgspec.Struct, frozen=True):
    """How the model may be made smaller, to reach `min_speedup`."""

    time_limit: str = "30m"
    size: tuple[Side, Side] | None = None  # The only input size to use.
    one_scene: bool = False  # Says so even if the data shows no fixed camera.


class Checks(msgspec.Struct, frozen=True):
    accept: tuple[Check, ...] = ()  # The checks whose faults the user intends.


class KnownAnswerChoice(msgspec.Struct, frozen=True):
    count: Annotated[int, msgspec.Meta(ge=2, le=32)] = 8
    synthetic: bool = True  # Otherwise the user's own samples go to every device.


class Spec(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    name: str
    version: str
    source: str
    task: str
    labels: str | None = None
    reserve: bool = True  # Whether a release may hold the source, for devices to time.
    sealed: bool = False  # Whether only devices that encrypt it with their TPM may have it.
    input: dict[str, Any] | None = None  # Checked later, with what the model says of itself.
    audio: dict[str, Any] | None = None  # Likewise.
    rows: dict[str, Any] | None = None  # Likewise.
    text: Text | None = None
    generation: Generation | None = None
    transcription: Transcription | None = None
    output: Output = Output()
    data: Data = Data()
    budget: Budget = Budget()
    shrink: Shrink = Shrink()
    checks: Checks = Checks()
    known_answers: KnownAnswerChoice = KnownAnswerChoice()
    steps: tuple[dict[str, Any], ...] = ()  # Checked in `steps`, by their kind.


def read_spec(path: Path) -> Spec:
    table = read_toml(path)
    if isinstance(table.get("version"), int | float):
        raise InputError(f'{path}: put the version in quotes, such as version = "1.0".')
    if isinstance(table.get("steps"), dict):
        raise InputError(f"{path}: begin each step with [[steps]], in two pairs of brackets.")
    if isinstance(shrink := table.get("shrink"), dict) and isinstance(shrink.get("size"), int):
        shrink["size"] = [shrink["size"]] * 2
    spec = convert_table(table, Spec, path)
    for key, value in (("name", spec.name), ("version", spec.version)):
        if not re.fullmatch(NAME_PATTERN, value):
            raise InputError(f"{path}: the {key} {value!r} must be {NAME_RULE}.")
    if spec.name == AGENT:
        raise InputError(f"{path}: the name {AGENT} is the agent's own. Choose another.")
    _check_shrink(spec, path)
    task = spec.task.strip().lower()
    if task not in (known := TASKS.names()):
        raise InputError(f"{path}: the task {task!r} is not supported. {suggestion(task, known)}")
    for own in (GENERATION, TRANSCRIPTION):
        if getattr(spec, own) and task != own:
            raise InputError(f'{path}: [{own}] is only for task = "{own}".')
    return msgspec.structs.replace(spec, task=task)


def _check_shrink(spec: Spec, path: Path) -> None:
    if spec.shrink != Shrink() and not spec.budget.min_speedup:
        raise InputError(f"{path}: [shrink] needs min_speedup under [budget].")
    try:
        if parse_seconds(spec.shrink.time_limit) > LONGEST_SHRINK_DAYS * 86_400:
            raise InputError(f"it may be at most {LONGEST_SHRINK_DAYS}d.")
    except InputError as error:
        raise InputError(f"{path}: shrink.time_limit: {error}") from error


def how_to_accept(check: Check) -> str:
    return f'If this is intended, write accept = ["{check}"] under [checks].'


def is_fleet(written: str) -> bool:
    return written.strip().lower().startswith("fleet:")


def locate(written: str, folder: Path, what: str) -> Path:
    """Finds a path from the spec, which may have been written on Windows."""
    if is_fleet(written):
        raise InputError(
            f"{written!r} cannot be {what}. It names the server's samples only as calibration or "
            "evaluation in a model's own spec, for `build`, `deploy` and `edgefleet.build`."
        )
    path = folder / Path(written.strip().replace("\\", "/")).expanduser()
    if not path.exists():
        raise InputError(f"Cannot find {what}, {path}. Paths start from the folder {folder}.")
    return path
