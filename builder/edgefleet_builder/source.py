"""The user's model: its inputs, outputs, metadata and configuration. It is never changed."""

import ast
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from edgefleet_builder.errors import one_line
from edgefleet_builder.formats import Contents, file_format
from edgefleet_common.errors import InputError, ModelError, TooLargeError
from edgefleet_ota.formats import digest_of, digest_of_file
from edgefleet_ota.manifest import Origin
from edgefleet_targets.pipeline import open_runtime
from edgefleet_targets.profiles import Target, builtin_targets
from edgefleet_targets.runtimes import MissingOperatorError, Runtime
from edgefleet_targets.tensors import TensorInfo

MAX_BYTES = 2**31 - 1  # The limit of both protobuf and FlatBuffers.
DTYPES = ("bool", "int", "uint", "float")
UNDECODABLE = {
    "segment": "segmentation",
    "semantic": "semantic segmentation",
    "pose": "pose",
    "obb": "oriented boxes (OBB)",
    "depth": "depth",
}


@dataclass(frozen=True)
class ModelConfig:
    """The settings in a model's configuration files. The spec overrides each."""

    architecture: str = ""  # As Transformers names it.
    input: dict[str, Any] = field(default_factory=dict)  # Keys of `[input]`.
    # `range`, `mean` and `std` from inside the model. A spec that gives one replaces them all.
    scaling: dict[str, Any] = field(default_factory=dict)
    # Settings that `input` cannot express, each with the `[input]` key that overrides it, if any.
    unsupported: dict[str, str | None] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)
    tokenizer: Path | None = None
    max_length: int | None = None
    pooling: str | None = None
    multi_label: bool | None = None
    sample_rate: int | None = None
    detr_softmax: bool | None = None  # Of a DETR: whether it has a class for no object.

    @property
    def has_scaling(self) -> bool:
        """Whether the configuration says how pixel values are scaled."""
        return "range" in self.input | self.scaling


@dataclass(frozen=True)
class Source:
    """The source model, as an ONNX or TFLite file that is loaded in a runtime."""

    path: Path
    format: Literal["onnx", "tflite"]
    contents: Contents
    runtime: Runtime
    digest: str
    size: int
    origin: Origin
    config: ModelConfig = field(default_factory=ModelConfig)
    checkpoint: Path | None = None  # What it was exported from.

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self.runtime.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self.runtime.outputs

    @property
    def is_float(self) -> bool:
        return self.contents.precision in ("fp32", "fp16")

    def output_name(self, name: str) -> str:
        """Returns the most meaningful name that the model has for an output, in lower case."""
        return self.contents.output_aliases.get(name, name).lower()

    @property
    def ultralytics_task(self) -> str | None:
        metadata = self.contents.metadata
        return metadata.get("task") if "stride" in metadata else None

    @property
    def undecodable_task(self) -> str | None:
        """The model's task, if only a task that names it in `ultralytics_tasks` may decode it.

        Such outputs look like a detector's, and would decode into nonsense.
        """
        stated = (self.contents.metadata.get(key, "") for key in ("task", "head"))
        return next((UNDECODABLE[word] for word in stated if word in UNDECODABLE), None)

    @property
    def stated_size(self) -> Any:
        size = self.config.input.get("size") or self._literal("imgsz")
        sides = list(size) if isinstance(size, list | tuple) else [size]
        is_size = len(sides) in (1, 2) and all(isinstance(it, int) and it > 0 for it in sides)
        return [sides[0], sides[-1]] if is_size else None

    @property
    def stated_keypoints(self) -> Any:
        """How many keypoints the metadata states, and how many values each has."""
        return self._literal("kpt_shape")

    @property
    def keypoint_names(self) -> Any:
        return self._literal("kpt_names")

    @property
    def class_names(self) -> Any:
        return self._literal("names") or self.config.labels

    def _literal(self, key: str) -> Any:
        """Reads a metadata value. Ultralytics writes them as Python literals."""
        try:
            return ast.literal_eval(self.contents.metadata.get(key, "None"))
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return None


def open_source(path: Path) -> Source:
    """Opens an ONNX or TFLite file."""
    kind: Literal["onnx", "tflite"] = "tflite" if path.suffix.lower() == ".tflite" else "onnx"
    _check_size(path, path.stat().st_size)
    contents = file_format(path).describe(path)
    files = (path, *contents.other_files)
    size = sum(file.stat().st_size for file in files)
    _check_size(path, size)
    try:
        runtime, _ = open_runtime(reference_target(kind), path, on_cpu=True, spin=False)
    except MissingOperatorError as error:
        raise InputError(str(error)) from error
    except ModelError as error:
        raise InputError(f"{one_line(str(error))} Export the model again.") from error
    for info in (*runtime.inputs, *runtime.outputs):
        if not info.dtype.startswith(DTYPES):
            raise InputError(f"The model's {info} is not a tensor of numbers. Export it as one.")
    digests = [digest_of_file(file) for file in files]
    digest = digests[0] if len(files) == 1 else digest_of("".join(digests).encode())
    origin = Origin(location=path.name, kind=kind, sha256=digest)
    return Source(path, kind, contents, runtime, digest, size, origin)


def reference_target(source_format: str, target: Target | None = None) -> Target:
    """Returns `target`, by default `cpu`, with the runtime that can read the source."""
    target = target or builtin_targets()["cpu"]
    if source_format == "onnx":
        return target
    lite = builtin_targets()["arm-litert"]
    needs = msgspec.structs.replace(target.needs, runtime_version=lite.needs.runtime_version)
    limits = msgspec.structs.replace(lite.limits, static_shapes=False, memory_mb=None)
    return msgspec.structs.replace(
        target, runtime=lite.runtime, needs=needs, limits=limits, options={}
    )


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise TooLargeError(f"{path} is past the limit of 2 GiB for a model.")
