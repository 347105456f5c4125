"""OpenVINO IR, quantised by NNCF."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import onnx
import openvino as ov
from openvino.passes import ConstantFolding, Manager

from edgefleet_builder.backends import Backend, Built, Recipe
from edgefleet_builder.backends.onnx_runtime import cpu_prober, require_onnx
from edgefleet_builder.backends.onnx_runtime.graph import float_graph
from edgefleet_builder.backends.onnx_runtime.repairs import (
    chosen_graph,
    prepare_weights,
    repairs_for,
)
from edgefleet_builder.backends.open_vino.files import save
from edgefleet_builder.backends.open_vino.quantise import quantise
from edgefleet_builder.errors import refusing
from edgefleet_builder.graph.layers import Layer
from edgefleet_builder.graph.weights import LEVELS
from edgefleet_builder.job import Job
from edgefleet_targets.profiles import Target


def open_backend(job: Job, target: Target) -> Backend:
    require_onnx(job)
    return OpenVinoBackend(job, target)


class OpenVinoBackend(Backend):
    @property
    def layers(self) -> Sequence[Layer]:
        return float_graph(self.job).layers if self.job.source.is_float else ()

    @property
    def repairs(self) -> Sequence[str]:
        return repairs_for(self.job)

    @property
    def prober(self) -> Backend:
        """NNCF takes seconds for each recipe. The same layers trouble ONNX Runtime."""
        return cpu_prober(self.job)

    def write(self, recipe: Recipe, folder: Path) -> Built:
        if not self.job.source.is_float:
            model = self._convert(self.job.source.path)
        elif recipe.quantises:
            model = self._quantise(recipe, folder)
        else:
            model = self._convert(float_graph(self.job).path)
        halve = "fp16" in self.target.precisions
        # The ports keep the source's order, which need not be the pipeline's.
        ports = msgspec.structs.replace(self.job.reference.spec, outputs=self.job.source.outputs)
        return Built(self.target, save(model, ports, folder, halve=halve))

    def _quantise(self, recipe: Recipe, folder: Path) -> Any:
        graph = chosen_graph(self.job, recipe.equalise)
        layers = recipe.quantised(graph.layers)
        seven_bits = self.target.build.get("weight_bits") == 7
        source, ranges = graph.load(one_sample=True), graph.ranges(recipe.calibration)
        levels = LEVELS / 2 if seven_bits else LEVELS
        prepare_weights(
            source, graph, layers, ranges, correct_bias=recipe.correct_bias, levels=levels
        )
        onnx.save(source, path := folder / "float.onnx")
        model = self._convert(path)
        path.unlink()
        return quantise(self.job, model, layers, ranges, graph.statistics, seven_bits=seven_bits)

    def _convert(self, path: Path) -> Any:
        shapes = {name: list(it) for name, it in self.job.reference.spec.static_shapes.items()}
        with refusing("OpenVINO cannot convert the model"):
            model = ov.Core().read_model(path)
            model.reshape(shapes)
            passes = Manager()
            passes.register_pass(ConstantFolding())
            passes.run_passes(model)
        return model
