"""The back end that writes OpenVINO IR, quantised by NNCF."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import onnx
import openvino as ov
from openvino.passes import ConstantFolding, Manager

from edgefleet_builder.backends import Backend, Built, Recipe
from edgefleet_builder.backends.onnx_runtime import require_onnx, shared_cpu_backend
from edgefleet_builder.backends.onnx_runtime.graph import float_graph
from edgefleet_builder.backends.onnx_runtime.weights import (
    graph_to_quantise,
    prepare_packing,
    prepare_weights,
    recipe_options_for,
)
from edgefleet_builder.backends.open_vino.files import save
from edgefleet_builder.backends.open_vino.packing import pack_weights
from edgefleet_builder.backends.open_vino.quantise import quantise
from edgefleet_builder.errors import refuse_on_error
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
    def recipe_options(self) -> Sequence[str]:
        return recipe_options_for(self.job)

    @property
    def savings(self) -> Sequence[str]:
        return ("pack_floats",)

    @property
    def sensitivity_backend(self) -> Backend:
        """The ONNX Runtime back end, in which the same layers are sensitive.

        NNCF would take seconds for each recipe.
        """
        return shared_cpu_backend(self.job, fuse_swish=True)

    def write(self, recipe: Recipe, folder: Path) -> Built:
        if not self.job.source.is_float:
            model = self._convert(self.job.source.path)
        elif recipe.quantises:
            model = self._quantise(recipe, folder)
        else:
            model = self._convert(float_graph(self.job).path)
        if recipe.pack_floats:
            pack_weights(model)
        fp16 = "fp16" in self.target.precisions
        # The ports keep the source's order, which need not be the pipeline's.
        ports = msgspec.structs.replace(self.job.reference.spec, outputs=self.job.source.outputs)
        return Built(self.target, save(model, ports, folder, fp16=fp16))

    def _quantise(self, recipe: Recipe, folder: Path) -> Any:
        graph = graph_to_quantise(self.job, recipe.equalise)
        layers = recipe.quantised(graph.layers)
        seven_bits = self.target.build.get("weight_bits") == 7
        source, ranges = graph.load(one_sample=True), graph.ranges(recipe.calibration)
        levels = LEVELS / 2 if seven_bits else LEVELS
        prepare_weights(
            source, graph, layers, ranges, correct_bias=recipe.correct_bias, levels=levels
        )
        prepare_packing(source, graph, recipe)
        onnx.save(source, path := folder / "float.onnx")
        model = self._convert(path)
        path.unlink()
        if not layers:
            return model
        return quantise(self.job, model, layers, ranges, graph.statistics, seven_bits=seven_bits)

    def _convert(self, path: Path) -> Any:
        shapes = {name: list(it) for name, it in self.job.reference.spec.static_shapes.items()}
        with refuse_on_error("OpenVINO cannot convert the model"):
            model = ov.Core().read_model(path)
            model.reshape(shapes)
            passes = Manager()
            passes.register_pass(ConstantFolding())
            passes.run_passes(model)
        return model
