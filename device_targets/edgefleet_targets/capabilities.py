"""What one device found by probing itself, and which targets that suits."""

import msgspec
from packaging.version import InvalidVersion, Version

from edgefleet_targets.profiles import Target
from edgefleet_targets.runtimes import RuntimeInfo


class Hardware(msgspec.Struct, frozen=True):
    architecture: str
    cpu_model: str = ""
    cpu_features: tuple[str, ...] = ()
    cores: int = 1
    memory_bytes: int = 0
    accelerators: dict[str, str] = {}  # Each kind, with what it says of itself.


class Capabilities(msgspec.Struct, frozen=True):
    hardware: Hardware
    runtimes: dict[str, RuntimeInfo] = {}
    stand_in: str | None = None  # A target whose artifact this device runs on its CPU.


def hardware_gap(target: Target, hardware: Hardware) -> str | None:
    """Why this is not the target's own hardware, or None if it is."""
    needs = target.needs
    if needs.architectures and hardware.architecture not in needs.architectures:
        return f"needs {' or '.join(needs.architectures)}, not {hardware.architecture}"
    if missing := sorted(set(needs.cpu_features) - set(hardware.cpu_features)):
        return f"needs a processor with {', '.join(missing)}"
    if needs.accelerator and needs.accelerator not in hardware.accelerators:
        return f"needs the accelerator {needs.accelerator}"
    return None


def why_unsuitable(target: Target, device: Capabilities) -> str | None:
    """Why the device cannot run the target's artifacts, or None if it can."""
    standing_in = device.stand_in == target.name
    if device.stand_in and not standing_in and target.name != "cpu":
        return f"is not {device.stand_in}, for which this device stands in"
    if not standing_in and (gap := hardware_gap(target, device.hardware)):
        return gap
    if name := target.stand_in_runtime:  # Without it, nothing would answer if the NPU failed.
        if not device.runtimes.get(name, RuntimeInfo()).version:
            return f"needs {name} for the CPU, which is missing or unusable"
        if standing_in:
            return None
    runtime = device.runtimes.get(target.runtime)
    if runtime is None or runtime.version is None:
        return f"needs {target.runtime}, which is missing or unusable"
    if _older(runtime.version, target.needs.runtime_version):
        return f"needs {target.runtime} {target.needs.runtime_version}, not {runtime.version}"
    if not standing_in and target.processor not in runtime.processors:
        return f"needs a build of {target.runtime} that can use {target.processor}"
    return None


def lacks_int8(target: Target, device: Capabilities) -> bool:
    """Whether the target's processor says that it has no 8-bit arithmetic."""
    offered = device.runtimes.get(target.runtime, RuntimeInfo()).processors.get(target.processor)
    return bool(offered and "int8" not in offered)


def _older(version: str, oldest: str | None) -> bool:
    try:
        return oldest is not None and Version(version) < Version(oldest)
    except InvalidVersion:
        return False  # A vendor's own build. The known answers will judge it.
