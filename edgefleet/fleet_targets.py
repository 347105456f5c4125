"""Chooses the targets that a model must be built for, to reach a fleet."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import msgspec

from edgefleet_builder.spec import read_spec
from edgefleet_builder.spec.steps import read_steps
from edgefleet_common.errors import EdgefleetError
from edgefleet_targets.capabilities import Capabilities, lacks_int8, why_unsuitable
from edgefleet_targets.chat.spec import GENERATION, LLAMA_CPP, generator_target
from edgefleet_targets.profiles import Target, known_targets
from edgefleet_targets.speech.spec import TRANSCRIPTION, can_transcribe


def describe_spec(path: Path) -> tuple[str, str, str | None]:
    """Returns a spec's name and version, and its runtime or task if that limits its targets."""
    spec = read_spec(path)
    if spec.task == GENERATION:
        return spec.name, spec.version, LLAMA_CPP
    if spec.task == TRANSCRIPTION:
        return spec.name, spec.version, TRANSCRIPTION
    specs = spec, *(it.spec for it in read_steps(spec, path).parts.values())
    has_tflite = any(it.source.lower().endswith(".tflite") for it in specs)
    return spec.name, spec.version, "litert" if has_tflite else None


def choose_targets(
    hardware: Sequence[dict[str, Any]], runtime: str | None, refused: Collection[str] = ()
) -> list[str]:
    """Returns the best target for each kind of device.

    An accelerator's target that was `refused` gives way to the device's next one, if it has any.
    """
    if not hardware:
        raise EdgefleetError(
            "No device is selected, so there is no hardware to build for. "
            "Add one with `edgefleet token create`, or see `edgefleet device list`."
        )
    usable = [it for it in known_targets().values() if runtime in (None, it.cpu_runtime)]
    usable = _generator_targets() if runtime == LLAMA_CPP else usable
    if runtime == TRANSCRIPTION:
        usable = list(filter(can_transcribe, known_targets().values()))
    chosen: set[str] = set()
    for kind in hardware:
        found = msgspec.convert(kind["capabilities"], Capabilities)
        suited: list[Target] = [it for it in usable if why_unsuitable(it, found) is None]
        # As on an old GPU, which would then be given nothing.
        suited = [it for it in suited if "int8" not in it.precisions or not lacks_int8(it, found)]
        suited = [it for it in suited if it.name not in refused or it.processor == "cpu"] or suited
        if suited:
            chosen.add(max(suited, key=lambda it: it.rank).name)
        elif runtime and (offered := found.runtimes.get(runtime)) and offered.version:
            chosen.add("cpu")  # For such a source, that target uses its runtime.
    if not chosen:
        raise EdgefleetError("No selected device can run this model. See `edgefleet device list`.")
    return sorted(chosen)


def _generator_targets() -> list[Target]:
    """A CPU's targets for other runtimes would all be the same, so they go behind its usual one."""
    known = known_targets().values()
    is_usual = {it.name: it.processor != "cpu" or it.runtime == "onnxruntime" for it in known}
    found = filter(None, map(generator_target, known))
    return [it if is_usual[it.name] else msgspec.structs.replace(it, rank=1) for it in found]
