"""Reads a spec's `[[steps]]`, and finds the other specs and the Python files that they name."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from edgefleet_builder.spec import Spec, locate, read_spec
from edgefleet_builder.tasks import build_task
from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_common.toml import convert_table, suggestion
from edgefleet_ota.formats import NAME_PATTERN
from edgefleet_ota.manifest import MAX_PARTS, MAX_STEPS
from edgefleet_targets.programs import (
    AFTER,
    BEFORE,
    CROP,
    MAIN,
    MODEL,
    PYTHON,
    STEPS,
    TILE,
    StepSpec,
)
from edgefleet_targets.programs.crop import RESERVED_NAMES, CropOptions
from edgefleet_targets.programs.tile import TileOptions

MAX_CODE_BYTES = 2**20
PART_NAME = r"[A-Za-z0-9][A-Za-z0-9._+-]{0,47}"


class _CropKeys(CropOptions, frozen=True, kw_only=True):
    part: str  # The path of its model's spec.
    name: str | None = None  # By default, that spec's.
    evaluation: str | None = None


@dataclass(frozen=True)
class PartPlan:
    spec: Spec
    path: Path
    evaluation: str | None  # Whole pictures, with boxes that have this model's classes.


@dataclass
class Plan:
    steps: list[StepSpec] = field(default_factory=list)  # As the manifest has them.
    parts: dict[str, PartPlan] = field(default_factory=dict)
    code: dict[str, Path] = field(default_factory=dict)  # By file name.


def read_steps(spec: Spec, path: Path) -> Plan:
    """The main model needs no step of its own. It runs after those that come before it."""
    plan = Plan()
    if len(spec.steps) >= MAX_STEPS:
        raise TooLargeError(f"{path} has {len(spec.steps)} steps. The limit is {MAX_STEPS - 1}.")
    for table in spec.steps:
        keys = dict(table)
        if (kind := keys.pop("kind", None)) not in (kinds := STEPS.names()):
            problem = f"there is no step {kind!r}" if kind else "each step needs a `kind`"
            raise InputError(f"{path}: {problem}. {suggestion(str(kind or ''), kinds)}")
        if kind in (TILE, CROP) and build_task(spec.task).truth != "boxes":
            raise InputError(
                f"{path}: the step {kind} needs a detector, and the task is {spec.task}. "
                "Put the steps in the detector's spec."
            )
        plan.steps.append(_read_step(kind, keys, path, plan))
    before = next((n for n, it in enumerate(plan.steps) if not it.is_before), len(plan.steps))
    if plan.steps and not any(it.kind in (MODEL, TILE) for it in plan.steps[before : before + 1]):
        plan.steps.insert(before, StepSpec(MODEL))
    if late := [it for it in plan.steps[before + 1 :] if it.is_before or it.kind in (MODEL, TILE)]:
        raise InputError(
            f"{path}: the step `{late[0]}` comes too late. List any with `before` first, then at "
            "most one `tile`, and then the others."
        )
    return plan


def _read_step(kind: str, keys: dict[str, Any], path: Path, plan: Plan) -> StepSpec:
    if kind == CROP:
        crop = convert_table(keys, _CropKeys, path, "steps.")
        options = {key: getattr(crop, key) for key in CropOptions.__struct_fields__}
        name = _add_part(crop, path, plan)
        if "margin" not in keys:
            options["margin"] = build_task(plan.parts[name].spec.task).crop_margin or 0
        return StepSpec(kind, name, _plain({k: it for k, it in options.items() if it is not None}))
    if kind == TILE:
        return StepSpec(kind, MAIN, _plain(convert_table(keys, TileOptions, path, "steps.")))
    if kind == MODEL and keys:
        raise InputError(f"{path}: the step {MODEL} runs this spec's model, and has no other keys.")
    if kind == PYTHON:
        if len(given := keys.keys() & {BEFORE, AFTER}) != 1:
            raise InputError(
                f'{path}: a Python step has either before = "FILE.py:FUNCTION", to change the '
                'input, or after = "FILE.py:FUNCTION", to change the predictions.'
            )
        keys |= {it: _add_code(str(keys[it]), path, plan) for it in given}
    return StepSpec(kind, MAIN, _plain(keys))


def _add_part(crop: _CropKeys, path: Path, plan: Plan) -> str:
    place = locate(crop.part, path.parent, "the part's spec")
    if place.suffix.lower() != ".toml":
        raise InputError(f"{path}: `part` names a spec. Write one with `edgefleet init {place}`.")
    if (spec := read_spec(place)).steps:
        raise InputError(f"{place} is a part of {path}, so it cannot have steps. Move them there.")
    name, taken = crop.name or spec.name, (MAIN, *RESERVED_NAMES, *plan.parts)
    if name.lower() in map(str.lower, taken) or not re.fullmatch(PART_NAME, name):
        raise InputError(
            f"{path}: the part's name {name!r} is taken, or is not up to 48 letters, digits and "
            ". _ + -. Give its step another `name`."
        )
    if len(plan.parts) == MAX_PARTS:
        raise TooLargeError(f"{path} is past the limit of {MAX_PARTS} parts.")
    plan.parts[name] = PartPlan(spec, place, crop.evaluation)
    return name


def _add_code(written: str, path: Path, plan: Plan) -> str:
    """Returns FILE:FUNCTION without the file's folder, which a release does not keep."""
    file, _, function = written.strip().rpartition(":")
    if not (file.endswith(".py") and function.isidentifier()):
        raise InputError(f"{path}: write {written!r} as FILE.py:FUNCTION.")
    place = locate(file, path.parent, "the Python step")
    if not (place.is_file() and re.fullmatch(NAME_PATTERN, place.name)):
        raise InputError(f"Name {place} with letters, digits and _, starting with a letter.")
    if place.stat().st_size > MAX_CODE_BYTES:
        raise TooLargeError(f"{place} is past the limit of {MAX_CODE_BYTES >> 20} MiB.")
    if not plan.code.setdefault(place.name, place).samefile(place):
        raise InputError(f"{path} uses two files named {place.name}. Rename one.")
    return f"{place.name}:{function}"


def _plain(options: object) -> dict[str, Any]:
    """The options as a device will read them."""
    return msgspec.json.decode(msgspec.json.encode(options), type=dict[str, Any])
