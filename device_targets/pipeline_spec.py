"""A pipeline as data. Reading it needs neither NumPy nor a decoder."""

from typing import Literal

import msgspec

from device_targets.image_spec import ImageSpec, Layout
from device_targets.tasks import OutputSpec
from device_targets.tensors import TensorInfo

Role = Literal["ids", "mask", "types"]


class Binding(msgspec.Struct, frozen=True, omit_defaults=True):
    """How one of the source model's tensors appears in an artifact."""

    name: str
    axes: tuple[int, ...] | None = None  # The artifact's tensor is the source's, transposed so.


class TextSpec(msgspec.Struct, frozen=True):
    """How tokens reach the model. The tokenizer is a file of the artifact."""

    roles: dict[str, Role]  # Of each input.
    max_length: int  # In tokens. The rest of a text is cut off.
    pad_id: int = 0  # For an artifact whose length is fixed.


class PipelineSpec(msgspec.Struct, frozen=True, kw_only=True):
    task: str
    inputs: tuple[TensorInfo, ...]  # The source model's, whichever artifact runs.
    outputs: tuple[TensorInfo, ...]
    image: ImageSpec | None = None
    text: TextSpec | None = None  # With neither, the model takes plain tensors.
    layout: Layout = "nchw"  # Of this artifact's image input.
    output: OutputSpec = OutputSpec()
    bindings: dict[str, Binding] = {}  # By the source's name, for the tensors that differ.

    @property
    def static_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the inputs for one sample, where no size may be open."""
        length = self.text.max_length if self.text else 1
        return {
            info.name: (1, max(length, info.shape[1])) if self.text else info.least_shape
            for info in self.inputs
        }


class Execution(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where an artifact really runs."""

    runtime: str
    runtime_version: str
    processor: str
    stand_in: bool = False  # On a CPU that is not the target's own hardware.
