"""The interface of a back end, which turns the source model and a recipe into model files.

A back end is a module with `open_backend`. It alone imports its vendor's tools, and is itself
imported only on use. A target's profile names it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Literal

import msgspec

from edgefleet_builder.errors import RefusedError, refuse_on_error
from edgefleet_builder.graph.layers import Layer
from edgefleet_builder.graph.ranges import METHODS
from edgefleet_builder.job import Job
from edgefleet_common.errors import InputError
from edgefleet_common.toml import suggestion
from edgefleet_targets.pipeline import Binding, Execution, Pipeline, PipelineSpec, open_runtime
from edgefleet_targets.preprocess import Layout
from edgefleet_targets.profiles import Target
from edgefleet_targets.runtimes import Runtime

PLUGIN_GROUP = "edgefleet.backends"
BUILTIN = {
    "source": "edgefleet_builder.backends.as_is",
    "onnx": "edgefleet_builder.backends.onnx_runtime",
    "openvino": "edgefleet_builder.backends.open_vino",
    "litert": "edgefleet_builder.backends.lite_rt",
    "vela": "edgefleet_builder.backends.lite_rt.vela",
    "qnn": "edgefleet_builder.backends.qualcomm",
    "rknn": "edgefleet_builder.backends.rockchip",
}

Precision = Literal["int8", "mixed", "fp16", "fp32"]
SAVINGS = ("pack_floats", "seven_bits")


class Recipe(msgspec.Struct, frozen=True):
    """The settings that decide an artifact's bytes, with the source model and calibration data."""

    precision: Precision
    calibration: str = METHODS[0]
    equalise: bool = False
    correct_bias: bool = False
    float_layers: tuple[str, ...] = ()
    seven_bits: bool = False  # Weights whose products cannot saturate, for x86's fastest kernels.
    pack_floats: bool = False  # The float layers' weights are stored in 8 bits.

    @property
    def quantises(self) -> bool:
        return self.precision in ("int8", "mixed")

    def quantised(self, layers: Sequence[Layer]) -> list[Layer]:
        return [layer for layer in layers if layer.name not in self.float_layers]


@dataclass(frozen=True)
class Built:
    """The model files that a back end wrote, and how to run them."""

    target: Target
    files: tuple[Path, ...]  # The runtime loads the first.
    layout: Layout | None = None  # Set only if it differs from the source's.
    bindings: Mapping[str, Binding] = field(default_factory=dict)
    stand_in: Path | None = None  # What a CPU runs, where it cannot run `files`.
    twin: "Built | None" = None  # Emulates the hardware's arithmetic on a CPU. Only for scoring.
    estimated_ms: float | None = None  # Latency on the target, from the vendor's compiler.
    notes: tuple[str, ...] = ()

    def pipeline_spec(self, job: Job) -> PipelineSpec:
        spec = job.reference.spec
        layout = self.layout or spec.layout
        return msgspec.structs.replace(spec, layout=layout, bindings=dict(self.bindings))

    def open(self, job: Job, threads: int = 0) -> tuple[Pipeline, Execution]:
        runtime, execution = open_runtime(
            self.target, self.stand_in or self.files[0], on_cpu=True, threads=threads, spin=False
        )
        return job.pipeline(self.pipeline_spec(job), runtime), execution


@dataclass(frozen=True, kw_only=True)
class Simulated(Built):
    """A twin that runs on a vendor's simulator."""

    simulator: str  # Its name and version, for the report.
    start: Callable[[], Runtime]

    @classmethod
    def of(cls, built: Built, simulator: str, start: Callable[[], Runtime]) -> "Simulated":
        """`start` gives a runtime with the same tensors as `built`."""
        tensors = built.layout, built.bindings
        return cls(built.target, built.files, *tensors, simulator=simulator, start=start)

    def open(self, job: Job, threads: int = 0) -> tuple[Pipeline, Execution]:
        runtime = self.start()
        execution = Execution(self.target.runtime, runtime.version, runtime.processor, True)
        return job.pipeline(self.pipeline_spec(job), runtime), execution


class Backend:
    """Writes model files for one target.

    Its methods raise RefusedError for what the vendor's tools cannot do.
    """

    max_float_macs = 1.0  # The share of multiply-adds that may stay in float.
    methods: Sequence[str] = METHODS  # Calibration methods, with the likely best first.

    def __init__(self, job: Job, target: Target) -> None:
        self.job = job
        self.target = target

    @property
    def precisions(self) -> Sequence[str]:
        """The precisions to try, cheapest first.

        A source that is already quantised keeps its own.
        """
        source = self.job.source
        return self.target.precisions if source.is_float else (source.contents.precision,)

    @property
    def layers(self) -> Sequence[Layer]:
        """The layers that a recipe can quantise or leave in float."""
        return ()

    @property
    def transformer_layers(self) -> Sequence[str]:
        """Those of a transformer that follows a convolutional network, as in DETR."""
        return ()

    @property
    def recipe_options(self) -> Sequence[str]:
        """The names of the recipe's on/off options that apply to this model."""
        return ()

    @property
    def savings(self) -> Sequence[str]:
        """The names of the recipe's options that save time or size, and cost some accuracy."""
        return ()

    @property
    def forecast_backend(self) -> "Backend":
        """The back end on which recipes are tried, which has the same arithmetic as this one.

        Targets that share it try each recipe only once.
        """
        return self

    @property
    def sensitivity_backend(self) -> "Backend":
        """The back end on which each layer's sensitivity is measured.

        Targets that share it measure only once.
        """
        return self.forecast_backend

    def write(self, recipe: Recipe, folder: Path) -> Built:
        raise NotImplementedError

    def make(self, recipe: Recipe, folder: Path) -> Built:
        """Calls `write`, so that an unexpected error refuses this recipe and not the build."""
        with refuse_on_error(f"The {recipe.precision} artifact cannot be written"):
            return self.write(recipe, folder)

    def compile(self, built: Built) -> Built:
        """Runs the last steps, which change no answer. Forecasts skip them."""
        return built


def changes_numbers(job: Job, target: Target) -> bool:
    """Whether the target needs other numbers than the source's, such as INT8 for FP32."""
    already_half = job.source.contents.precision == target.precisions[0] == "fp16"
    as_it_is = target.backend == "source" or (target.backend == "onnx" and already_half)
    return job.source.is_float and not as_it_is


def open_backend(job: Job, target: Target) -> Backend:
    modules = {entry.name: entry.module for entry in entry_points(group=PLUGIN_GROUP)} | BUILTIN
    if target.backend not in modules:
        advice = suggestion(target.backend, modules)
        raise InputError(f"The target {target.name} names the back end {target.backend}. {advice}")
    if target.backend in ("openvino", "litert", "vela", "qnn", "rknn"):
        _refuse_classical_operators(job)
    backend: Backend = import_module(modules[target.backend]).open_backend(job, target)
    return backend


def _refuse_classical_operators(job: Job) -> None:
    """Refuses trees, SVMs and their like, which no converter takes. A Scaler is restated."""
    for operator in job.source.contents.operators:
        if operator.startswith("ai.onnx.ml.") and operator != "ai.onnx.ml.Scaler":
            raise RefusedError(
                f"Only ONNX Runtime has the operator {operator}. Build for cpu, x86-cpu or arm-cpu."
            )
