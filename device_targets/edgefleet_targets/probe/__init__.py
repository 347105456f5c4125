"""Finds out what this machine can do."""

from edgefleet_targets.capabilities import Capabilities
from edgefleet_targets.probe.hardware import probe_hardware
from edgefleet_targets.probe.runtimes import probe_runtime
from edgefleet_targets.runtimes import adapter_modules


def probe(stand_in: str | None = None) -> Capabilities:
    runtimes = {name: probe_runtime(name) for name in sorted(adapter_modules())}
    return Capabilities(probe_hardware(), runtimes, stand_in)
