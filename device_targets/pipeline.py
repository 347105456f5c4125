"""From an input to predictions: preprocess, infer, decode.

Calibration, scoring, known answers and serving all run this code, so they cannot drift apart.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from device_targets.capabilities import hardware_gap
from device_targets.errors import ModelError, UnavailableError
from device_targets.preprocess import Geometry, ImageSpec, Layout, Picture, Preprocessor
from device_targets.probe.hardware import probe_hardware
from device_targets.profiles import Target
from device_targets.runtimes import LoadRequest, Runtime, load_adapter
from device_targets.tasks import OutputSpec, Prediction, Task
from device_targets.tasks.classification import Classification
from device_targets.tensors import TensorInfo, Tensors

TASKS: dict[str, Callable[[OutputSpec, Sequence[str]], Task]] = {"classification": Classification}


class PipelineSpec(msgspec.Struct, frozen=True, kw_only=True):
    task: str
    inputs: tuple[TensorInfo, ...]  # The source model's, whichever artifact runs.
    outputs: tuple[TensorInfo, ...]
    image: ImageSpec
    layout: Layout = "nchw"  # Of this artifact's image input.
    output: OutputSpec = OutputSpec()


class Execution(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where an artifact really runs."""

    runtime: str
    runtime_version: str
    processor: str
    stand_in: bool = False  # On a CPU that is not the target's own hardware.


@dataclass(frozen=True)
class Prepared:
    tensors: Tensors
    geometry: Geometry


def open_runtime(
    target: Target, model: Path, *, on_cpu: bool, threads: int = 0, cache: Path | None = None
) -> tuple[Runtime, Execution]:
    """Load on the target's own processor or, with `on_cpu`, on this CPU whatever the target."""
    gap = hardware_gap(target, probe_hardware())
    if gap and not on_cpu:
        raise UnavailableError(f"The target {target.name} {gap}.")
    stand_in = on_cpu and (gap is not None or target.processor != "cpu")
    processor = "cpu" if stand_in else target.processor
    options = target.stand_in_options if stand_in else target.options
    request = LoadRequest(model, processor, options, threads, cache)
    runtime = load_adapter(target.runtime).open_model(request)
    return runtime, Execution(target.runtime, runtime.version, runtime.processor, stand_in)


class Pipeline:
    def __init__(self, spec: PipelineSpec, labels: Sequence[str], runtime: Runtime) -> None:
        if spec.task not in TASKS:
            raise ModelError(f"This version of Edgefleet does not know the task {spec.task!r}.")
        self.spec = spec
        self.runtime = runtime
        self.task = TASKS[spec.task](spec.output, labels)
        self._input = runtime.inputs[0]
        self._preprocessor = Preprocessor(
            **msgspec.structs.asdict(spec.image),
            layout=spec.layout,
            dtype=self._input.dtype,
            quantisation=self._input.quantisation,
        )

    def prepare(self, picture: Picture, pixel_format: str = "rgb") -> Prepared:
        tensor, geometry = self._preprocessor.with_geometry(picture, pixel_format)
        return Prepared({self._input.name: tensor}, geometry)

    def answer(self, prepared: Prepared) -> list[Prediction]:
        return self.task.decode(self.runtime.infer(prepared.tensors), prepared.geometry)

    def predict(self, picture: Picture, pixel_format: str = "rgb") -> list[Prediction]:
        """Raises InputError for a bad picture, and ModelError when the model is at fault."""
        return self.answer(self.prepare(picture, pixel_format))
