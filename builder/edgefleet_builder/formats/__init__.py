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
    """What a model file holds: its operators, versions, sizes and metadata."""

    operators: dict[str, str]  # The first node of each, by its name in a profile's limits.
    precision: str = "fp32"
    opset: int | None = None
    ir_version: int | None = None
    open_inputs: tuple[str, ...] = ()
    working_bytes: int = 0  # The size of the tensors of the node that needs most memory.
    other_files: tuple[Path, ...] = ()
    metadata: dict[str, str] = field(default_factory=dict)
    output_aliases: dict[str, str] = field(default_factory=dict)  # What the graph calls an output.
    stated_classes: int | None = None  # From a detector's post-processing. No background class.


class FileFormat(Protocol):
    def describe(self, path: Path) -> Contents:
        """Reads what the file holds. Raises InputError if it is damaged."""
        ...

    def tensor_spans(self, path: Path) -> list[TensorSpan]: ...


class _UnknownFormat:
    """A plugin's own format. Only the file's size can be checked against a target's limits."""

    def describe(self, path: Path) -> Contents:
        return Contents({})

    def tensor_spans(self, path: Path) -> list[TensorSpan]:
        return []


def file_format(path: Path) -> FileFormat:
    is_unknown = path.suffix == ".bin" and not path.with_suffix(".xml").exists()
    if is_unknown or path.suffix.lower() not in MODULES:
        return _UnknownFormat()
    return cast(FileFormat, import_module(f"{__name__}.{MODULES[path.suffix.lower()]}"))


def large_tensor_spans(path: Path) -> tuple[TensorSpan, ...]:
    """Returns where the large tensors lie, in the file's order. No two share bytes or a name."""
    spans = file_format(path).tensor_spans(path)
    by_offset = {span.offset: span for span in spans if span.length >= LEAST_MAPPED_BYTES}
    by_name = {span.name: span for span in by_offset.values()}
    return tuple(sorted(by_name.values(), key=lambda span: span.offset))
