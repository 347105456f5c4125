"""Inputs: how one kind of data is decoded, and prepared as a model's tensors.

Each kind has one module here. `PipelineSpec.input_kind` says which one a model takes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from edgefleet_common.errors import InputError, ModelError
from edgefleet_targets.pipeline_spec import Binding, PipelineSpec
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import Predictions
from edgefleet_targets.tensors import TensorInfo, Tensors

INPUTS = {
    "pictures": "edgefleet_targets.inputs.picture:PictureInput",
    "rows": "edgefleet_targets.inputs.rows:RowInput",
    "sound": "edgefleet_targets.inputs.sound:SoundInput",
    "tensors": "edgefleet_targets.inputs.arrays:ArrayInput",
    "text": "edgefleet_targets.inputs.text:TextInput",
}
NO_TEXT = "This model takes no text. Give a file's bytes, not its name."

Looks = tuple[float, ...]  # Such as a picture's brightness, contrast and sharpness.


@dataclass(frozen=True)
class Prepared:
    tensors: Tensors  # As the artifact takes them.
    geometry: Geometry | None
    tokens: int | None = None  # Of a text, without its padding.
    # Of an input longer than the model takes, each window's tensors. `tensors` are one of those.
    windows: Sequence[Callable[[], Tensors]] = ()
    real: Tensors | None = None  # Of a caller's own tensors or rows, before any rounding.

    @property
    def window_count(self) -> int:
        return len(self.windows) or 1

    def one_window(self) -> "Prepared":
        return replace(self, windows=())


class Port:
    """One tensor of the source model, with its counterpart in the artifact."""

    def __init__(
        self, source: TensorInfo, offered: Sequence[TensorInfo], bindings: Mapping[str, Binding]
    ) -> None:
        binding = bindings.get(source.name, Binding(source.name))
        artifact = next((info for info in offered if info.name == binding.name), None)
        if artifact is None:
            raise ModelError(f"The model has no tensor named {binding.name!r}.")
        self.source, self.artifact, self.axes = source, artifact, binding.axes


class Input:
    """Turns what a caller gives into one artifact's tensors. Bad data raises InputError."""

    looks_are_distances = False  # From the usual, so that only a high one is unusual.

    def __init__(self, spec: PipelineSpec, ports: Sequence[Port], tokenizer: Path | None) -> None:
        self.spec, self.ports = spec, ports

    def decode(self, given: Any, pixel_format: str = "rgb") -> Any:
        """Reads a file or a value into a form that any model of this kind can prepare."""
        raise NotImplementedError

    def prepare(self, decoded: Any) -> Prepared:
        raise NotImplementedError

    def adopt(
        self, inputs: Tensors, geometry: Geometry | None = None, tokens: int | None = None
    ) -> Prepared:
        """Takes tensors as the source model does, or one sample with a batch of one."""
        given = {it.source.name: it.source.to_real(inputs[it.source.name]) for it in self.ports}
        tensors = {}
        for port in self.ports:
            real = self._fill(given[port.source.name], port)
            moved = real if port.axes is None else real.transpose(port.axes)
            tensors[port.artifact.name] = port.artifact.from_real(moved)
        return Prepared(tensors, geometry, tokens, real=given)

    def combine(self, windows: Iterable[Tensors]) -> Tensors:
        """Makes one set of outputs from those for each of an input's windows."""
        raise NotImplementedError

    def check(self, batch: Tensors) -> None:
        """Refuses a caller's own tensors if they have the right shapes but wrong values."""

    def draw(self, decoded: Any, answer: Predictions) -> Image.Image | None:
        """An RGB picture of an input, with what its answer places in it. None if it has none.

        `edgefleet run --draw` and the build's report show it, and add the rest of the answer.
        """
        return None

    def looks(self, prepared: Prepared) -> Looks | None:
        """Measures an input as the model sees it, so that drift shows."""
        return None

    def inspect(self, batch: Tensors) -> tuple[Geometry | None, Looks | None]:
        """The geometry and the looks of the first sample in a caller's own tensors."""
        return None, None

    def split(self, batch: Tensors, *, always: bool = False) -> list[Tensors]:
        """Splits a batch into samples, where the source takes a batch and the artifact cannot."""
        batched = [port for port in self.ports if port.source.shape[:1] == (-1,)]
        batched = batched if self.spec.batch else []
        sizes = {len(batch[port.source.name]) for port in batched}
        if len(sizes) > 1:
            raise InputError("The inputs hold different numbers of samples.")
        if not batched or (not always and all(port.artifact.shape[0] == -1 for port in batched)):
            return [batch]
        return [
            batch | {port.source.name: batch[port.source.name][i : i + 1] for port in batched}
            for i in range(sizes.pop())
        ]

    def _fill(self, value: NDArray[Any], port: Port) -> NDArray[Any]:
        """Repeats a sample to fill a fixed batch, or drops its batch axis if the model has none."""
        if self.spec.batch > 1 and len(value) == 1:
            return value.repeat(self.spec.batch, axis=0)
        return value[0] if value.ndim > len(port.source.shape) else value


def open_input(spec: PipelineSpec, offered: Sequence[TensorInfo], tokenizer: Path | None) -> Input:
    """Makes the input that a spec names. `offered` are the artifact's own input tensors."""
    kind: type[Input] = resolve_name(INPUTS[spec.input_kind])
    return kind(spec, [Port(info, offered, spec.bindings) for info in spec.inputs], tokenizer)
