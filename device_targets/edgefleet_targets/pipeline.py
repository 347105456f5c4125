"""From an input to predictions: preprocess, infer, decode.

Calibration, scoring, known answers and serving all run this code, so they cannot drift apart.
Callers see the source model's tensors, whatever names, axes and types an artifact uses.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgefleet_common.errors import InputError, ModelError, UnavailableError
from edgefleet_targets.arrays import Arrays, to_inputs
from edgefleet_targets.pipeline_spec import Binding as Binding
from edgefleet_targets.pipeline_spec import Execution as Execution
from edgefleet_targets.pipeline_spec import PipelineSpec as PipelineSpec
from edgefleet_targets.preprocess import Frame, Geometry, Preprocessor
from edgefleet_targets.probe import missing_hardware
from edgefleet_targets.profiles import Target
from edgefleet_targets.runtimes import LoadRequest, Runtime, load_adapter
from edgefleet_targets.runtimes.compiled import open_with_cache
from edgefleet_targets.tasks import Prediction, task_type
from edgefleet_targets.tensors import TensorInfo, Tensors
from edgefleet_targets.text import TextEncoder, pad


@dataclass(frozen=True)
class Prepared:
    tensors: Tensors  # As the artifact takes them.
    geometry: Geometry | None
    tokens: int | None = None  # Of a text, without its padding.


def open_runtime(
    target: Target,
    model: Path,
    *,
    on_cpu: bool,
    threads: int = 0,
    cache: Path | None = None,
    spin: bool = True,
) -> tuple[Runtime, Execution]:
    """Load on the target's own processor or, with `on_cpu`, on this CPU whatever the target."""
    gap = missing_hardware(target)
    if gap and not on_cpu:
        raise UnavailableError(f"The target {target.name} {gap}.")
    stand_in = on_cpu and (gap is not None or target.processor != "cpu")
    processor = "cpu" if stand_in else target.processor
    options = target.stand_in_options if stand_in else target.options
    request = LoadRequest(model, processor, options, threads, cache, spin)
    runtime = open_with_cache(load_adapter(target.runtime), request)
    return runtime, Execution(target.runtime, runtime.version, runtime.processor, stand_in)


class Pipeline:
    def __init__(
        self,
        spec: PipelineSpec,
        labels: Sequence[str],
        runtime: Runtime,
        tokenizer: Path | None = None,
    ) -> None:
        self.spec = spec
        self.runtime = runtime
        self.task = task_type(spec.task)(spec.output, labels)
        self._inputs = [_Port(info, runtime.inputs, spec.bindings) for info in spec.inputs]
        self._outputs = [_Port(info, runtime.outputs, spec.bindings) for info in spec.outputs]
        self._text = TextEncoder(spec.text, tokenizer) if spec.text and tokenizer else None
        self._preprocessor: Preprocessor | None = None
        if spec.image is not None:
            self._preprocessor = Preprocessor(
                **msgspec.structs.asdict(spec.image),
                layout=spec.layout,
                dtype=self._inputs[0].artifact.dtype,
                quantisation=self._inputs[0].artifact.quantisation,
            )

    def prepare(
        self, given: Arrays | Frame | str, pixel_format: str = "rgb", yuv: str = "bt601"
    ) -> Prepared:
        """Takes a picture, a text, or for a model of plain tensors arrays or their file."""
        if self._text:
            return self.adopt(self._text(given))
        if isinstance(given, str):
            raise InputError("This model takes no text. Give a file's bytes, not its name.")
        if self._preprocessor is None:
            if isinstance(given, Frame):
                raise InputError("This model takes tensors, not a picture.")
            parts = self._split(to_inputs(given, self.spec.sample_inputs), always=True)
            if len(parts) > 1:
                raise InputError(f"This is a batch of {len(parts)}. Predict one sample at a time.")
            return self.adopt(parts[0])
        if isinstance(given, Mapping):
            raise InputError("This model takes a picture, not named tensors.")
        tensor, geometry = self._preprocessor.with_geometry(given, pixel_format, yuv)
        return Prepared(
            {self._inputs[0].artifact.name: self._fill(tensor, self._inputs[0])}, geometry
        )

    def looks(self, prepared: Prepared) -> tuple[float, float, float] | None:
        """A picture's brightness, contrast and sharpness, as the model sees it."""
        if self._preprocessor is None or prepared.geometry is None:
            return None
        return self._preprocessor.looks(self.picture_tensor(prepared), prepared.geometry)

    def picture_tensor(self, prepared: Prepared) -> NDArray[Any]:
        """A prepared picture, with a batch of one."""
        tensor = next(iter(prepared.tensors.values()))
        return tensor[:1] if self.spec.batch else tensor[None]

    def adopt(
        self, inputs: Tensors, geometry: Geometry | None = None, tokens: int | None = None
    ) -> Prepared:
        """Takes tensors as the source model does, or one sample with a batch of one."""
        if self.spec.text:
            tokens = tokens or next(iter(inputs.values())).shape[-1]
            inputs = pad(inputs, self.spec.text, self._inputs[0].artifact.shape[-1])
        tensors = {}
        for port in self._inputs:
            real = port.source.to_real(self._fill(inputs[port.source.name], port))
            moved = real if port.axes is None else real.transpose(port.axes)
            tensors[port.artifact.name] = port.artifact.from_real(moved)
        return Prepared(tensors, geometry, tokens)

    def outputs(self, prepared: Prepared) -> Tensors:
        return self.first_sample(self.batch_outputs(prepared))

    def first_sample(self, outputs: Tensors) -> Tensors:
        """With a batch of one, where the model's batch is fixed at another size or is absent."""
        batch = self.spec.batch
        if batch == 1:
            return outputs
        if batch == 0:
            return {
                name: value if value.ndim > 1 and len(value) == 1 else value[None]
                for name, value in outputs.items()
            }
        name, first = next(iter(outputs.items()))
        if first.shape[:1] != (batch,):
            raise ModelError(
                f"The output {name!r} {list(first.shape)} has no row for each of the {batch} "
                "samples in a batch. Export the model with a batch of 1."
            )
        return {
            n: value[:1] if value.shape[:1] == (batch,) else value for n, value in outputs.items()
        }

    def batch_outputs(self, prepared: Prepared) -> Tensors:
        """Real values, with the source model's names, order and axes."""
        values = self.runtime.infer(prepared.tensors)
        outputs, ids = {}, next(iter(prepared.tensors.values())).shape
        for port in self._outputs:
            real = port.artifact.to_real(values[port.artifact.name])
            moved = real if port.axes is None else real.transpose(np.argsort(port.axes))
            # Where there is a vector for each token, those of the padding go.
            padded = (
                prepared.tokens and moved.ndim in (len(ids) + 1, 3) and moved.shape[-2] == ids[-1]
            )
            outputs[port.source.name] = moved[..., : prepared.tokens, :] if padded else moved
        return outputs

    def infer(self, inputs: Tensors) -> Tensors:
        """Runs the artifact as if it were the source model: the same names, shapes and types."""
        batch = to_inputs(inputs, self.spec.inputs)
        if self._text:
            self._text.check(batch)
        parts = [self.batch_outputs(self.adopt(part)) for part in self._split(batch)]
        joined = parts[0]
        if len(parts) > 1:
            joined = {n: np.concatenate([np.atleast_1d(p[n]) for p in parts]) for n in joined}
        return {info.name: info.from_real(joined[info.name]) for info in self.spec.outputs}

    def answer(self, prepared: Prepared) -> list[Prediction]:
        return self.task.decode(self.outputs(prepared), prepared.geometry)

    def predict(self, given: Arrays | str, pixel_format: str = "rgb") -> list[Prediction]:
        """Raises InputError for a bad input, and ModelError when the model is at fault."""
        return self.answer(self.prepare(given, pixel_format))

    def _fill(self, value: NDArray[Any], port: "_Port") -> NDArray[Any]:
        """One sample fills a fixed batch, or loses its batch axis for a model that has none."""
        if self.spec.batch > 1 and len(value) == 1:
            return value.repeat(self.spec.batch, axis=0)
        return value[0] if value.ndim > len(port.source.shape) else value

    def _split(self, batch: Tensors, *, always: bool = False) -> list[Tensors]:
        """One sample at a time, where the source takes a batch and this artifact does not."""
        batched = [port for port in self._inputs if port.source.shape[:1] == (-1,)]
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


class _Port:
    """One tensor of the source model, with its counterpart in the artifact."""

    def __init__(
        self, source: TensorInfo, offered: Sequence[TensorInfo], bindings: Mapping[str, Binding]
    ) -> None:
        binding = bindings.get(source.name, Binding(source.name))
        artifact = next((info for info in offered if info.name == binding.name), None)
        if artifact is None:
            raise ModelError(f"The model has no tensor named {binding.name!r}.")
        self.source, self.artifact, self.axes = source, artifact, binding.axes
