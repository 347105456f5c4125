"""Reads model files: what they hold, and where their weights lie."""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from edgefleet_ota.manifest import TensorSpan

MODULES = {
    ".onnx": "onnx_file",
    ".tflite": "tflite_file",
    ".xml": "openvino_file",
    ".bin": "openvino_file",
}
LEAST_MAPPED_BYTES = 256


@dataclass(frozen=True)
class Contents:
    operators: dict[str, str]  # Each, as a profile's limits spell it, with the first node of it.
    precision: str = "fp32"
    opset: int | None = None
    ir_version: int | None = None
    open_inputs: tuple[str, ...] = ()
    working_bytes: int = 0  # The tensors of the node that needs most.
    other_files: tuple[Path, ...] = ()
    metadata: dict[str, str] = field(default_factory=dict)
    output_aliases: dict[str, str] = field(default_factory=dict)  # What the graph calls an output.
    stated_classes: int | None = None  # By a detector's post-processing, without the background.


class FileFormat(Protocol):
    def describe(self, path: Path) -> Contents:
        """Raises InputError if the file is damaged."""
        ...

    def tensor_spans(self, path: Path) -> list[TensorSpan]: ...


class _Opaque:
    """A format of a plugin's own. Only its size can be held to a target's limits."""

    def describe(self, path: Path) -> Contents:
        return Contents({})

    def tensor_spans(self, path: Path) -> list[TensorSpan]:
        return []


def file_format(path: Path) -> FileFormat:
    is_foreign = path.suffix == ".bin" and not path.with_suffix(".xml").exists()
    if is_foreign or path.suffix.lower() not in MODULES:
        return _Opaque()
    return cast(FileFormat, import_module(f"{__name__}.{MODULES[path.suffix.lower()]}"))


def sizeable_spans(path: Path) -> tuple[TensorSpan, ...]:
    """In the file's order, with no two on the same bytes or of the same name."""
    spans = file_format(path).tensor_spans(path)
    by_offset = {span.offset: span for span in spans if span.length >= LEAST_MAPPED_BYTES}
    by_name = {span.name: span for span in by_offset.values()}
    return tuple(sorted(by_name.values(), key=lambda span: span.offset))
