"""Targets as data: one TOML file for each kind of hardware with its runtime.

A manifest embeds its whole profile, so neither the server nor a device needs the file.
"""

import os
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import msgspec

from edgefleet_common.errors import InputError
from edgefleet_common.toml import convert_table, read_toml, suggestion

USER_FOLDER_VARIABLE = "EDGEFLEET_TARGETS"
FORMAT = 1
_BUILTIN = Path(__file__).parent
# The source model, which a build adds beside quantised artifacts. A device gets it only where a
# timing has shown it to be faster than those.
RESERVE = "cpu-float"
PRECISIONS = ("int8", "mixed", "fp16", "fp32")
TargetName = Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9][a-z0-9-]{0,62}\Z")]


class Needs(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a device must have. An empty field asks for nothing."""

    architectures: tuple[str, ...] = ()
    cpu_features: tuple[str, ...] = ()
    accelerator: str | None = None
    runtime_version: str | None = None  # The oldest that is supported.
    memory_bytes: int = 0  # Where the artifact needs far more than its files, as for a cache.


class Limits(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the oldest supported runtime can take. The builder holds each artifact to them."""

    opset: int | None = None
    ir_version: int | None = None
    static_shapes: bool = False
    memory_mb: int | None = None  # For the model's files and its largest tensors together.
    # Shell patterns, such as onnx.Conv, com.microsoft.*, tflite.CONV_2D or openvino.If.
    operators: tuple[str, ...] = ("*",)
    unsupported_operators: tuple[str, ...] = ()
    tensorrt_qdq: bool = False  # Q/DQ nodes must keep TensorRT's rules.
    exclusive: bool = False  # The accelerator holds one model at a time.


class Target(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    name: TargetName
    description: str
    rank: int  # A device tries the artifacts that suit it from the highest rank down.
    runtime: str
    processor: str  # In the runtime adapter's words: cpu, npu, tensorrt.
    stand_in_runtime: str | None = None  # What a CPU uses, where `runtime` cannot use one.
    precisions: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]  # Cheapest first.
    backend: str = "source"  # The builder's back end,
    build: dict[str, Any] = {}  # and its options.
    needs: Needs = Needs()
    limits: Limits = Limits()
    options: dict[str, Any] = {}  # For the adapter, on the target's own hardware.
    stand_in_options: dict[str, Any] = {}  # For the adapter, on any other CPU.

    @property
    def cpu_runtime(self) -> str:
        return self.stand_in_runtime or self.runtime

    @property
    def exclusive_accelerator(self) -> str | None:
        """The kind of its accelerator, if that holds one model at a time."""
        is_exclusive = self.limits.exclusive and self.processor != "cpu"
        return (self.needs.accelerator or self.processor) if is_exclusive else None


def read_target(path: Path) -> Target:
    """A profile that `extends` a built-in one states only what differs."""
    table = read_toml(path)
    if (base := table.pop("extends", None)) is not None:
        is_builtin = path.parent == _BUILTIN
        extended = (
            read_target(_BUILTIN / f"{base}.toml")
            if is_builtin
            else _named(str(base), builtin_targets())
        )
        table = _merge(msgspec.to_builtins(extended), table)
    target = convert_table(table, Target, path)
    if target.format > FORMAT:
        raise InputError(f"{path} has format {target.format}. Upgrade Edgefleet.")
    if unknown := set(target.precisions) - set(PRECISIONS):
        raise InputError(f"{path}: precisions has {min(unknown)}. Choose from {PRECISIONS}.")
    return target


@cache
def builtin_targets() -> dict[str, Target]:
    return _read_folder(_BUILTIN)


def known_targets() -> dict[str, Target]:
    """The built-in targets, and the user's own from the folder in EDGEFLEET_TARGETS."""
    folder = os.environ.get(USER_FOLDER_VARIABLE)
    return builtin_targets() | (_read_folder(Path(folder)) if folder else {})


def reserve_target() -> Target:
    about = "The source model as it is, for hardware on which it was timed as the fastest."
    cpu = builtin_targets()["cpu"]
    return msgspec.structs.replace(cpu, name=RESERVE, description=about, rank=-1)


def find_target(name: str) -> Target:
    """By its name, or by the path of its profile."""
    return read_target(Path(name)) if name.endswith(".toml") else _named(name, known_targets())


def _read_folder(folder: Path) -> dict[str, Target]:
    return {target.name: target for target in map(read_target, sorted(folder.glob("[!.]*.toml")))}


def _named(name: str, targets: dict[str, Target]) -> Target:
    if name not in targets:
        raise InputError(f"There is no target named {name!r}. {suggestion(name, targets)}")
    return targets[name]


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = base | changes
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merge(base[key], value)
    return merged
