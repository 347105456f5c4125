"""The back end that writes TFLite artifacts, from a TFLite or an ONNX source."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from edgefleet_builder.backends import Backend, Built, Recipe
from edgefleet_builder.backends.lite_rt.graph import lite_graph
from edgefleet_builder.backends.lite_rt.quantise import quantise
from edgefleet_builder.backends.onnx_runtime import shared_cpu_backend
from edgefleet_builder.backends.onnx_runtime.weights import recipe_options_for
from edgefleet_builder.errors import RefusedError
from edgefleet_builder.graph.layers import Layer
from edgefleet_builder.graph.ranges import choose_ranges
from edgefleet_builder.job import Job
from edgefleet_builder.source import reference_target
from edgefleet_targets.profiles import Target


def open_backend(job: Job, target: Target) -> Backend:
    return LiteBackend(job, target)


class LiteBackend(Backend):
    def __init__(self, job: Job, target: Target) -> None:
        super().__init__(job, target)
        self._converts = job.source.format == "onnx"
        if self._converts and not job.source.is_float:
            raise RefusedError(
                "Only a float ONNX model can become TFLite. Give that as the source."
            )

    @property
    def layers(self) -> Sequence[Layer]:
        return lite_graph(self.job).layers if self.job.source.is_float else ()

    @property
    def recipe_options(self) -> Sequence[str]:
        return recipe_options_for(self.job)

    @property
    def forecast_backend(self) -> Backend:
        return self.job.shared(
            LiteBackend, lambda: LiteBackend(self.job, reference_target("tflite"))
        )

    @property
    def sensitivity_backend(self) -> Backend:
        if self._converts:
            shared = shared_cpu_backend(self.job)
            if {layer.name for layer in self.layers} <= {layer.name for layer in shared.layers}:
                return shared
        return self.forecast_backend

    def write(self, recipe: Recipe, folder: Path) -> Built:
        path = folder / "model.tflite"
        if not self.job.source.is_float:
            return Built(self.target, (shutil.copyfile(self.job.source.path, path),))
        graph = lite_graph(self.job, recipe.equalise)
        if recipe.quantises:
            layers = recipe.quantised(graph.layers)
            ranges = choose_ranges(graph.ops, graph.statistics, recipe.calibration)
            quantise(graph, layers, ranges, path, correct_bias=recipe.correct_bias)
        else:
            shutil.copyfile(graph.built.files[0] if self._converts else self.job.source.path, path)
        return replace(graph.built, target=self.target, files=(path,))
