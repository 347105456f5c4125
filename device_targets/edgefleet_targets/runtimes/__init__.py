"""The contract of a runtime adapter, and how one is found.

An adapter is a module with `probe` and `open_model`. It runs on the processor asked for or raises:
it never falls back. It alone imports its vendor's library, and is itself imported only on use.

An adapter that can use an accelerator also has `accelerators(root)`, which finds them from Linux's
files under `root`. So that this works before the runtime is installed, such an adapter imports its
library inside its functions, and names it in `LIBRARY`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, cast

import msgspec

from edgefleet_common.errors import UnavailableError
from edgefleet_targets.privacy import silence_vendors
from edgefleet_targets.tensors import TensorInfo, Tensors

PLUGIN_GROUP = "edgefleet.runtimes"
BUILTIN = {
    "litert": "edgefleet_targets.runtimes.lite_rt",
    "onnxruntime": "edgefleet_targets.runtimes.onnx_runtime",
    "openvino": "edgefleet_targets.runtimes.open_vino",
}


class RuntimeInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one runtime can do on this machine, or why it can do nothing."""

    version: str | None = None
    processors: dict[str, tuple[str, ...]] = {}  # Each with the precisions that it computes in.
    problem: str | None = None


@dataclass(frozen=True)
class LoadRequest:
    model: Path
    processor: str = "cpu"
    options: Mapping[str, Any] = field(default_factory=dict)
    threads: int = 0  # 0 leaves the choice to the runtime.
    cache: Path | None = None  # For compiled forms. The folder belongs to this artifact alone.
    spin: bool = True  # Idle threads may spin. That is quicker, unless the cores are all busy.


class Runtime(Protocol):
    """One loaded model. Calls must not overlap."""

    version: str
    processor: str  # The one really in use.
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]

    def infer(self, inputs: Tensors) -> Tensors: ...


class Adapter(Protocol):
    def probe(self) -> RuntimeInfo: ...

    def open_model(self, request: LoadRequest) -> Runtime: ...


def adapter_modules() -> dict[str, str]:
    return {entry.name: entry.module for entry in entry_points(group=PLUGIN_GROUP)} | BUILTIN


def load_adapter(name: str) -> Adapter:
    """Imports an adapter with its vendor's library."""
    adapter = _import(_module_of(name), name)
    if library := getattr(adapter, "LIBRARY", None):
        _import(library, name)
    return cast(Adapter, adapter)


def find_accelerators(name: str, root: Path) -> dict[str, str]:
    """Each kind of accelerator that one adapter finds, with a few words about it."""
    try:
        finder = getattr(_import(_module_of(name), name), "accelerators", None)
    except UnavailableError:
        return {}
    return {kind: text for kind, text in finder(root).items() if text} if finder else {}


def read_system_file(path: Path) -> str:
    """The text of a file in /proc, /sys or /etc. Empty if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip("\0\n")
    except OSError:
        return ""


def device_with_driver(root: Path, pattern: str, driver: str) -> str:
    """Describes the first device in /sys that matches and has that driver. Empty if none does."""
    for device in sorted(root.glob(pattern)):
        if (device / "driver").resolve().name == driver:
            return f"PCI device {read_system_file(device / 'device')}"
    return ""


def _module_of(name: str) -> str:
    if (module := BUILTIN.get(name) or adapter_modules().get(name)) is None:
        raise UnavailableError(f"No adapter for the runtime {name} is installed.")
    return module


def _import(module: str, name: str) -> ModuleType:
    silence_vendors()
    try:
        return import_module(module)
    except ImportError as error:
        raise UnavailableError(
            f"{name} cannot be imported ({error}). Install Edgefleet's extra of that name."
        ) from error
