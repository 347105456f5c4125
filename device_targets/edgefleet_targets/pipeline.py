"""From an input to predictions: preprocess, infer, decode.

Calibration, scoring, known answers and serving all run this code, so they cannot drift apart.
Callers see the source model's tensors, whatever names, axes and types an artifact uses.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from edgefleet_common.errors import ModelError, UnavailableError
from edgefleet_targets.inputs import Port, Prepared, open_input
from edgefleet_targets.inputs.arrays import Arrays, to_inputs
from edgefleet_targets.pipeline_spec import Binding as Binding
from edgefleet_targets.pipeline_spec import Execution as Execution
from edgefleet_targets.pipeline_spec import PipelineSpec as PipelineSpec
from edgefleet_targets.preprocess import Frame
from edgefleet_targets.probe import missing_hardware
from edgefleet_targets.profiles import Target
from edgefleet_targets.runtimes import LoadRequest, Runtime, load_adapter
from edgefleet_targets.runtimes.compiled import open_with_cache
from edgefleet_targets.tasks import GIVEN, TASKS, Prediction
from edgefleet_targets.tensors import Tensors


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
    name = target.cpu_runtime if on_cpu else target.runtime
    runtime = open_with_cache(load_adapter(name), request)
    return runtime, Execution(name, runtime.version, runtime.processor, stand_in)


class Pipeline:
    """One loaded model, with its input and its task."""

    def __init__(
        self,
        spec: PipelineSpec,
        labels: Sequence[str],
        runtime: Runtime,
        tokenizer: Path | None = None,
    ) -> None:
        self.spec = spec
        self.runtime = runtime
        self.task = TASKS.find(spec.task)(spec.output, labels)
        self.input = open_input(spec, runtime.inputs, tokenizer)
        self._outputs = [Port(info, runtime.outputs, spec.bindings) for info in spec.outputs]

    def prepare(self, given: Arrays | Frame | str, pixel_format: str = "rgb") -> Prepared:
        """Decodes and prepares a picture, a sound, a text or arrays, whichever the model takes."""
        return self.input.prepare(self.input.decode(given, pixel_format))

    def outputs(self, prepared: Prepared, advance: Callable[[], None] = lambda: None) -> Tensors:
        """`advance` is called before each window of a long input."""
        if not prepared.windows:
            outputs = self.first_sample(self.batch_outputs(prepared))
            if self.task.reads_input and prepared.real:
                given = next(iter(prepared.real.values()))
                outputs[GIVEN] = given[:1] if self.spec.batch > 1 else given
            return outputs

        def each_window() -> Iterator[Tensors]:
            for tensors in prepared.windows:
                advance()
                yield self.outputs(Prepared(tensors(), None))

        return self.input.combine(each_window())

    def first_sample(self, outputs: Tensors) -> Tensors:
        """Gives outputs a batch of one, where the model has another fixed batch or none."""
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
        """Runs the model. The outputs are real values, with the source's names, order and axes."""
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
        self.input.check(batch)
        parts = [self.batch_outputs(self.input.adopt(part)) for part in self.input.split(batch)]
        joined = parts[0]
        if len(parts) > 1:
            joined = {n: np.concatenate([np.atleast_1d(p[n]) for p in parts]) for n in joined}
        return {info.name: info.from_real(joined[info.name]) for info in self.spec.outputs}

    def answer(self, prepared: Prepared) -> list[Prediction]:
        return self.task.decode(self.outputs(prepared), prepared.geometry)

    def predict(self, given: Arrays | str, pixel_format: str = "rgb") -> list[Prediction]:
        """Answers one input. Raises InputError for a bad one, and ModelError if the model fails."""
        return self.answer(self.prepare(given, pixel_format))
