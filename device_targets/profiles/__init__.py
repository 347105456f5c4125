"""Targets as data: one TOML file for each kind of hardware with its runtime.

A manifest embeds its whole profile, so neither the server nor a device needs the file.
"""

import difflib
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import msgspec

from device_targets.errors import InputError

TargetName = Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9][a-z0-9-]{0,62}\Z")]


class Needs(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a device must have. An empty field asks for nothing."""

    architectures: tuple[str, ...] = ()
    cpu_features: tuple[str, ...] = ()
    accelerator: str | None = None
    runtime_version: str | None = None  # The oldest that is supported.


class Target(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    name: TargetName
    description: str
    rank: int  # A device tries the artifacts that suit it from the highest rank down.
    runtime: str
    processor: str  # In the runtime adapter's words: cpu, npu, tensorrt.
    precisions: tuple[str, ...]  # Cheapest first.
    needs: Needs = Needs()
    options: dict[str, Any] = {}  # For the adapter, on the target's own hardware.
    stand_in_options: dict[str, Any] = {}  # For the adapter, on any other CPU.


def read_target(path: Path) -> Target:
    try:
        return msgspec.toml.decode(path.read_bytes(), type=Target)
    except (OSError, msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a target profile: {error}.") from error


@cache
def builtin_targets() -> dict[str, Target]:
    targets = map(read_target, sorted(Path(__file__).parent.glob("*.toml")))
    return {target.name: target for target in targets}


def find_target(name: str) -> Target:
    targets = builtin_targets()
    if name in targets:
        return targets[name]
    nearest = difflib.get_close_matches(name.lower(), targets, n=1)
    advice = f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(targets)}."
    raise InputError(f"There is no target named {name!r}. {advice}")
