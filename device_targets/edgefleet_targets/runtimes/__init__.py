"""The contract of a runtime adapter, and how one is found.

An adapter is a module with `probe` and `open_model`. It runs on the processor asked for or raises:
it never falls back. It alone imports its vendor's library, and is itself imported only on use.

An adapter that can use an accelerator also has `accelerators(root)`, which finds them from Linux's
files under `root`. So that this works before the runtime is installed, such an adapter imports its
library inside its functions, and names it in `LIBRARY`. Its `SETUP` says what each kind needs.
"""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import entry_points, version
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, cast

import msgspec

from edgefleet_common.errors import ModelError, UnavailableError
from edgefleet_targets.privacy import silence_vendors
from edgefleet_targets.tensors import TensorInfo, Tensors

PLUGIN_GROUP = "edgefleet.runtimes"
BUILTIN = {
    "litert": "edgefleet_targets.runtimes.lite_rt",
    "onnxruntime": "edgefleet_targets.runtimes.onnx_runtime",
    "openvino": "edgefleet_targets.runtimes.open_vino",
    "rknn": "edgefleet_targets.runtimes.rknn",
}
NO_CPU = ("rknn",)  # These are of no use without their accelerator, so are probed only beside it.
_MISSING_OPERATOR = (  # As ONNX Runtime, LiteRT and OpenVINO say it.
    r"(\S+?)\(-?\d+\) is not a registered function/op",
    r"No Op registered for (\S+)",
    r"unresolved custom op: (\S+?)\.?(?:\s|See|$)",
    r"Didn't find op for \w+ opcode '([^']+)'",
    r"No conversion rule found for operations: ([^\n]+)",
)


class RuntimeInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one runtime can do on this machine, or why it can do nothing."""

    version: str | None = None
    processors: dict[str, tuple[str, ...]] = {}  # Each with the precisions that it computes in.
    problem: str | None = None
    is_missing: bool = False  # It is not installed, as opposed to broken.


@dataclass(frozen=True)
class Setup:
    """What one kind of accelerator needs of its machine."""

    nodes: tuple[str, ...]  # Shell patterns, for the device files that its user must open.
    advice: str  # Where its runtime and driver come from.
    covers: tuple[str, ...] = ()  # Other kinds under which the same hardware is listed.
    may_idle: bool = False  # Many own it and leave it unused, so a missing runtime is no fault.


def load_failure(runtime: str, model: Path, error: Exception) -> ModelError:
    """Words a runtime's refusal of a model. An operator that it lacks is named first."""
    for pattern in _MISSING_OPERATOR:
        if found := re.search(pattern, str(error)):
            return MissingOperatorError(
                f"{runtime} has no operator {found[1].lstrip(':')}, which {model.name} uses. "
                "Export the model with standard operators only."
            )
    return ModelError(f"{runtime} cannot load {model.name}: {error}")


class MissingOperatorError(ModelError):
    """A model uses a custom operator, or one that is newer than the runtime."""


class MissingRuntimeError(UnavailableError):
    """A runtime is not installed."""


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


def setup_of(name: str, kind: str, present: Container[str]) -> Setup | None:
    """What one adapter says that a kind of accelerator needs, among those that are present."""
    setups: dict[str, Setup] = getattr(_import(_module_of(name), name), "SETUP", {})
    covering = (it for other, it in setups.items() if other in present and kind in it.covers)
    return next(covering, setups.get(kind))


def numpy_clash(name: str) -> str:
    return f"This build of {name} is for NumPy 1, not {version('numpy')}. Install 'numpy<2'."


def read_system_file(path: Path) -> str:
    """The text of a file in /proc, /sys or /etc. Empty if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip("\0\n")
    except OSError:
        return ""


def device_with_driver(root: Path, pattern: str, *drivers: str) -> str:
    """Describes the first device in /sys that matches and has such a driver. Empty if none does."""
    for device in sorted(root.glob(pattern)):
        if (device / "driver").resolve().name in drivers:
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
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise MissingRuntimeError(
                f"{name} is not installed. Install Edgefleet's extra of that name."
            ) from error
        # A module that was built for NumPy 1 fails beside NumPy 2, often with no text at all.
        if re.search(r"^$|numpy\.core|_ARRAY_API", str(error)) and version("numpy")[:2] != "1.":
            raise UnavailableError(numpy_clash(name)) from error
        raise UnavailableError(f"{name} cannot be imported: {error}") from error
