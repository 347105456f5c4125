"""A pipeline as data. Reading it needs neither NumPy nor a decoder."""

import math
from typing import Annotated, Literal

import msgspec

from edgefleet_targets.chat.spec import CHAT, ChatSpec
from edgefleet_targets.rows.spec import RowsSpec
from edgefleet_targets.sound.spec import AudioSpec
from edgefleet_targets.speech.spec import SPEECH, SpeechSpec
from edgefleet_targets.tasks import OutputSpec
from edgefleet_targets.tensors import TensorInfo

MAX_SIDE = 8192

Side = Annotated[int, msgspec.Meta(ge=1, le=MAX_SIDE)]
Layout = Literal["nchw", "nhwc"]
FilterName = Literal["bilinear", "bicubic", "linear"]
Role = Literal["ids", "mask", "types"]


class ImageSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The `[input]` table of a spec: how a picture becomes what the model was trained on."""

    size: tuple[Side, Side]  # Height, width.
    resize: Literal["stretch", "crop", "letterbox"] = "stretch"
    crop_fraction: Annotated[float, msgspec.Meta(ge=0.01, le=1)] = 1.0
    pad: Annotated[int, msgspec.Meta(ge=0, le=255)] = 114
    anchor: Literal["center", "top-left"] = "center"
    filter: FilterName = "bilinear"
    color: Literal["rgb", "bgr", "gray"] = "rgb"
    range: tuple[float, float] = (0.0, 1.0)
    mean: tuple[float, ...] = (0.0,)  # One for all channels, or one each in the model's order.
    std: tuple[float, ...] = (1.0,)
    scaled_jpeg: bool = False  # Decode a large JPEG at a half, a quarter or an eighth of its size.

    def __post_init__(self) -> None:
        for key, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, self.channels):
                raise ValueError(
                    f"{key} has {len(values)} values, but {self.color} has {self.channels} channels"
                )
        if not all(map(math.isfinite, (*self.range, *self.mean, *self.std))):
            raise ValueError("range, mean and std must be finite numbers")
        if min(self.std) <= 0:
            raise ValueError("std must be above zero")
        if self.range[0] == self.range[1]:
            raise ValueError("the two ends of range must differ")

    @property
    def channels(self) -> int:
        return 1 if self.color == "gray" else 3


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
    audio: AudioSpec | None = None
    rows: RowsSpec | None = None
    chat: ChatSpec | None = None
    speech: SpeechSpec | None = None
    text: TextSpec | None = None  # With none of these, the model takes plain tensors.
    layout: Layout = "nchw"  # Of this artifact's image input.
    output: OutputSpec = OutputSpec()
    bindings: dict[str, Binding] = {}  # By the source's name, for the tensors that differ.
    batch: int = 1  # Above 1, the model takes just so many samples. With 0 it has no batch axis.

    @property
    def input_kind(self) -> str:
        if self.chat:
            return CHAT
        if self.speech:
            return SPEECH
        if self.rows:
            return "rows"
        if self.audio:
            return "sound"
        return "pictures" if self.image else "text" if self.text else "tensors"

    @property
    def sample_inputs(self) -> tuple[TensorInfo, ...]:
        """The inputs as one sample fills them."""
        return with_batch_of_one(self.inputs) if self.batch > 1 else self.inputs

    @property
    def static_shapes(self) -> dict[str, tuple[int, ...]]:
        """The inputs' shapes for one sample, with no size left open."""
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
