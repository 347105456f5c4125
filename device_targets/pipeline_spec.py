"""A pipeline as data. Reading it needs neither NumPy nor a decoder."""

import msgspec

from device_targets.image_spec import ImageSpec, Layout
from device_targets.tasks import OutputSpec
from device_targets.tensors import TensorInfo


class Binding(msgspec.Struct, frozen=True, omit_defaults=True):
    """How one of the source model's tensors appears in an artifact."""

    name: str
    axes: tuple[int, ...] | None = None  # The artifact's tensor is the source's, transposed so.


class PipelineSpec(msgspec.Struct, frozen=True, kw_only=True):
    task: str
    inputs: tuple[TensorInfo, ...]  # The source model's, whichever artifact runs.
    outputs: tuple[TensorInfo, ...]
    image: ImageSpec | None = None  # None for a model that takes plain tensors.
    layout: Layout = "nchw"  # Of this artifact's image input.
    output: OutputSpec = OutputSpec()
    bindings: dict[str, Binding] = {}  # By the source's name, for the tensors that differ.


class Execution(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where an artifact really runs."""

    runtime: str
    runtime_version: str
    processor: str
    stand_in: bool = False  # On a CPU that is not the target's own hardware.
