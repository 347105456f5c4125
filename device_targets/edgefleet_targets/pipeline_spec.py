"""A pipeline as data. Reading it needs neither NumPy nor a decoder."""

from typing import Literal

import msgspec

from edgefleet_targets.image_spec import ImageSpec, Layout
from edgefleet_targets.tasks import OutputSpec
from edgefleet_targets.tensors import TensorInfo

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
    batch: int = 1  # Above 1, the model takes just so many samples. With 0 it has no batch axis.

    @property
    def input_kind(self) -> str:
        return "pictures" if self.image else "text" if self.text else "tensors"

    @property
    def sample_inputs(self) -> tuple[TensorInfo, ...]:
        """The inputs as one sample fills them."""
        return with_batch_of_one(self.inputs) if self.batch > 1 else self.inputs

    @property
    def static_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the inputs for one sample, where no size may be open."""
        shapes = {info.name: info.least_shape for info in self.inputs}
        if text := self.text:
            return {name: (*it[:-1], max(text.max_length, it[-1])) for name, it in shapes.items()}
        return shapes


def with_batch_of_one(infos: tuple[TensorInfo, ...]) -> tuple[TensorInfo, ...]:
    return tuple(msgspec.structs.replace(info, shape=(1, *info.shape[1:])) for info in infos)


class Execution(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where an artifact really runs."""

    runtime: str
    runtime_version: str
    processor: str
    stand_in: bool = False  # On a CPU that is not the target's own hardware.
