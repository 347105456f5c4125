"""Finds out what this machine can do."""

from device_targets.capabilities import Capabilities
from device_targets.probe.hardware import probe_hardware
from device_targets.probe.runtimes import probe_runtime
from device_targets.runtimes import adapter_modules


def probe(stand_in: str | None = None) -> Capabilities:
    runtimes = {name: probe_runtime(name) for name in sorted(adapter_modules())}
    return Capabilities(probe_hardware(), runtimes, stand_in)
