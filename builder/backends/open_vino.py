"""OpenVINO IR, quantised by NNCF."""

import contextlib
import io
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import nncf
import openvino as ov
from nncf.quantization.range_estimator import RangeEstimatorParametersSet as Estimators

from builder.backends import Backend, Built, Recipe
from builder.backends.onnx_runtime import cpu_prober, require_onnx
from builder.backends.onnx_runtime.graph import FloatGraph, float_graph
from builder.backends.onnx_runtime.repairs import chosen_graph, repairs_for
from builder.errors import refusing
from builder.graph.layers import Layer
from builder.job import Job, prepare
from device_targets.profiles import Target

ESTIMATORS = {
    "minmax": Estimators.MINMAX,
    "average": Estimators.MEAN_MINMAX,
    "mse": Estimators.HISTOGRAM,
}
# NNCF calibrates anew for each recipe, and keeps some statistics for each sample.
MAX_SAMPLES = 96


def open_backend(job: Job, target: Target) -> Backend:
    require_onnx(job)
    nncf.set_log_level(logging.ERROR)
    return OpenVinoBackend(job, target)


class OpenVinoBackend(Backend):
    calibrations = tuple(ESTIMATORS)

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
        spec = self.job.reference.spec
        graph = chosen_graph(self.job, recipe.equalise) if self.job.source.is_float else None
        with refusing("OpenVINO cannot convert the model"):
            model = ov.Core().read_model(graph.path if graph else self.job.source.path)
            model.reshape({info.name: list(info.least_shape) for info in spec.inputs})
        if graph and recipe.quantises:
            model = self._quantise(model, graph, recipe)
        _name_steadily(model)
        for ports, infos in ((model.inputs, spec.inputs), (model.outputs, spec.outputs)):
            for port, info in zip(ports, infos, strict=True):
                port.get_tensor().set_names({info.name})
        path = folder / "model.xml"
        with refusing("OpenVINO cannot save the model"):
            ov.save_model(model, path, compress_to_fp16="fp16" in self.target.precisions)
        return Built(self.target, (path, path.with_suffix(".bin")))

    def _quantise(self, model: Any, graph: FloatGraph, recipe: Recipe) -> Any:
        seven_bits = self.target.build.get("weight_bits") == 7
        advanced = nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.ENABLE if seven_bits else nncf.OverflowFix.DISABLE,
            activations_range_estimator_params=ESTIMATORS.get(recipe.calibration),
            disable_bias_correction=not recipe.correct_bias,
        )
        samples = self.job.search_samples[:MAX_SAMPLES]
        data = nncf.Dataset(samples, lambda sample: prepare(self.job.reference, sample).tensors)
        ignored = nncf.IgnoredScope(names=_float_nodes(model, graph, recipe), validate=False)
        # NNCF draws its progress on standard output, which belongs to the build's result.
        with refusing("NNCF cannot quantise the model"), contextlib.redirect_stdout(io.StringIO()):
            return nncf.quantize(
                model,
                data,
                preset=nncf.QuantizationPreset.MIXED,
                subset_size=len(samples),
                ignored_scope=ignored,
                advanced_parameters=advanced,
            )


def _float_nodes(model: Any, graph: FloatGraph, recipe: Recipe) -> list[str]:
    """OpenVINO makes several nodes of one ONNX operator, but keeps the name of its output."""
    quantised = {
        name
        for layer in graph.layers
        if layer.name not in recipe.float_layers
        for op in (layer.core, *(layer.others if "Conv" in layer.core.kind else ()))
        for name in op.outputs
    }
    return [
        node.get_friendly_name()
        for node, tensor in _origins(model)
        if tensor not in quantised and node.get_type_name() not in ("Constant", "Parameter")
    ]


def _origins(model: Any) -> Iterator[tuple[Any, str]]:
    """Each node, last first, with the nearest named tensor that it leads to."""
    inherited: dict[str, str] = {}
    for node in reversed(model.get_ordered_ops()):
        own = sorted(name for output in node.outputs() for name in output.get_names())
        unnamed = node.get_type_name() in ("Constant", "Convert") and node.get_name() in inherited
        tensor = inherited.get(node.get_name(), "") if unnamed or not own else own[0]
        for value in node.input_values():
            inherited[value.get_node().get_name()] = tensor
        yield node, tensor


def _name_steadily(model: Any) -> None:
    """OpenVINO numbers new nodes by a counter of the process, so two builds would differ."""
    seen: Counter[str] = Counter()
    for node, tensor in list(_origins(model)):
        seen[tensor] += 1
        node.set_friendly_name(f"{tensor}/{seen[tensor]}")
        for key in list(node.get_rt_info()):
            del node.get_rt_info()[key]
    model.set_friendly_name("model")
    if model.has_rt_info("nncf"):
        del model.get_rt_info()["nncf"]
