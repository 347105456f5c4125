"""The contract of a back end, which turns the source model and a recipe into model files.

A back end is a module with `open_backend`. It alone imports its vendor's tools, and is itself
imported only on use. A target's profile names it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Literal

import msgspec

from edgefleet_builder.errors import refusing
from edgefleet_builder.graph.layers import Layer
from edgefleet_builder.graph.ranges import METHODS
from edgefleet_builder.job import Job
from edgefleet_common.errors import InputError
from edgefleet_common.toml import suggestion
from edgefleet_targets.pipeline import Binding, Execution, Pipeline, PipelineSpec, open_runtime
from edgefleet_targets.preprocess import Layout
from edgefleet_targets.profiles import Target

PLUGIN_GROUP = "edgefleet.backends"
BUILTIN = {
    "source": "edgefleet_builder.backends.as_is",
    "onnx": "edgefleet_builder.backends.onnx_runtime",
    "openvino": "edgefleet_builder.backends.open_vino",
    "litert": "edgefleet_builder.backends.lite_rt",
    "vela": "edgefleet_builder.backends.lite_rt.vela",
}

Precision = Literal["int8", "mixed", "fp16", "fp32"]


class Recipe(msgspec.Struct, frozen=True):
    """All that decides an artifact's bytes, beside the source model and the calibration data."""

    precision: Precision
    calibration: str = METHODS[0]
    equalise: bool = False
    correct_bias: bool = False
    float_layers: tuple[str, ...] = ()

    @property
    def quantises(self) -> bool:
        return self.precision in ("int8", "mixed")

    def quantised(self, layers: Sequence[Layer]) -> list[Layer]:
        return [layer for layer in layers if layer.name not in self.float_layers]


@dataclass(frozen=True)
class Built:
    target: Target
    files: tuple[Path, ...]  # The runtime loads the first.
    layout: Layout | None = None  # Where it is not the source's.
    bindings: Mapping[str, Binding] = field(default_factory=dict)
    stand_in: Path | None = None  # What a CPU runs, where it cannot run `files`.
    twin: "Built | None" = None  # Computes on a CPU what the hardware would, for scoring alone.
    estimated_ms: float | None = None  # By the vendor's compiler.
    notes: tuple[str, ...] = ()

    def pipeline_spec(self, job: Job) -> PipelineSpec:
        spec = job.reference.spec
        layout = self.layout or spec.layout
        return msgspec.structs.replace(spec, layout=layout, bindings=dict(self.bindings))

    def open(self, job: Job) -> tuple[Pipeline, Execution]:
        runtime, execution = open_runtime(
            self.target, self.stand_in or self.files[0], on_cpu=True, spin=False
        )
        return job.pipeline(self.pipeline_spec(job), runtime), execution


class Backend:
    """Its methods raise RefusedError for what the vendor's tools cannot do."""

    max_float_macs = 1.0  # The share of multiply-adds that may stay in float.
    methods: Sequence[str] = METHODS  # Of choosing the activations' ranges, the likeliest first.

    def __init__(self, job: Job, target: Target) -> None:
        self.job = job
        self.target = target

    @property
    def precisions(self) -> Sequence[str]:
        """Those to try, cheapest first. A source that is already quantised keeps its own."""
        source = self.job.source
        return self.target.precisions if source.is_float else (source.contents.precision,)

    @property
    def layers(self) -> Sequence[Layer]:
        """Those that a recipe can quantise or leave in float."""
        return ()

    @property
    def repairs(self) -> Sequence[str]:
        """The switches of a recipe that apply to this model."""
        return ()

    @property
    def forecaster(self) -> "Backend":
        """A back end with the same arithmetic. A recipe is tried once for all that share it."""
        return self

    @property
    def prober(self) -> "Backend":
        """The back end on which the layers' sensitivity is measured, once for all that share it."""
        return self.forecaster

    def write(self, recipe: Recipe, folder: Path) -> Built:
        raise NotImplementedError

    def make(self, recipe: Recipe, folder: Path) -> Built:
        """`write`, where a graph that no one foresaw costs a recipe and not the whole build."""
        with refusing(f"The {recipe.precision} artifact cannot be written"):
            return self.write(recipe, folder)

    def compile(self, built: Built) -> Built:
        """The steps that change no answer, which the search can do without."""
        return built


def changes_numbers(job: Job, target: Target) -> bool:
    """False where the source's own numbers are already what the target wants."""
    already_half = job.source.contents.precision == target.precisions[0] == "fp16"
    as_it_is = target.backend == "source" or (target.backend == "onnx" and already_half)
    return job.source.is_float and not as_it_is


def open_backend(job: Job, target: Target) -> Backend:
    modules = {entry.name: entry.module for entry in entry_points(group=PLUGIN_GROUP)} | BUILTIN
    if target.backend not in modules:
        advice = suggestion(target.backend, modules)
        raise InputError(f"The target {target.name} names the back end {target.backend}. {advice}")
    backend: Backend = import_module(modules[target.backend]).open_backend(job, target)
    return backend
