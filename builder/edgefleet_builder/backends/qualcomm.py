"""The back end that writes ONNX for Qualcomm's NPU, which the device compiles.

Qualcomm's libraries have terms of their own, so the builder never installs them. Where its user
has, their x86 back end scores the artifact.
"""

from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgefleet_builder.backends import Backend, Built, Recipe, Simulated, changes_numbers
from edgefleet_builder.backends.as_is import AsIs
from edgefleet_builder.backends.onnx_runtime import OnnxBackend, require_onnx
from edgefleet_builder.backends.onnx_runtime.weights import graph_to_quantise
from edgefleet_builder.errors import RefusedError
from edgefleet_builder.graph.ranges import Range
from edgefleet_builder.job import Job
from edgefleet_common.errors import UnavailableError
from edgefleet_targets.profiles import Target
from edgefleet_targets.runtimes import LoadRequest, Runtime, load_adapter, qnn

UNCHECKED = (
    "Only a device will show whether the NPU takes every layer. If you accept Qualcomm's terms, "
    f"install {qnn.PACKAGE} beside the builder, which then checks that and scores on it."
)


def open_backend(job: Job, target: Target) -> Backend:
    require_onnx(job)
    return (QnnBackend if changes_numbers(job, target) else QuantisedSource)(job, target)


class QnnBackend(OnnxBackend):
    def write(self, recipe: Recipe, folder: Path) -> Built:
        built = super().write(recipe, folder)
        if recipe.quantises:
            model = onnx.load(built.files[0])
            ranges = graph_to_quantise(self.job, recipe.equalise).ranges(recipe.calibration)
            _quantise_products(model.graph, ranges)
            onnx.save(model, built.files[0])
        return built

    def compile(self, built: Built) -> Built:
        return _with_simulator(built)


class QuantisedSource(AsIs):
    def compile(self, built: Built) -> Built:
        return _with_simulator(built)


def _with_simulator(built: Built) -> Built:
    if not qnn.is_installed():
        return replace(built, notes=(*built.notes, UNCHECKED))

    def start() -> Runtime:
        request = LoadRequest(built.files[0], "qnn", built.target.options)
        try:
            return load_adapter("onnxruntime").open_model(request)
        except UnavailableError as error:  # Such as a layer that stays on the CPU.
            raise RefusedError(str(error)) from error

    name = f"Qualcomm's back end for this computer ({qnn.PACKAGE} {version(qnn.PACKAGE)})"
    return replace(built, twin=Simulated.of(built, name, start))


def _quantise_products(graph: onnx.GraphProto, ranges: Mapping[str, Range]) -> None:
    """Rounds each quantised matrix product's output. One that gives floats stays on the CPU."""
    dequantised = {it.output[0] for it in graph.node if it.op_type == "DequantizeLinear"}
    readers = [(name, it.op_type) for it in graph.node for name in it.input]
    has_float_reader = {name for name, kind in readers if kind != "QuantizeLinear"}
    has_float_reader |= {it.name for it in graph.output}
    nodes = []
    for node in graph.node:
        nodes.append(node)
        is_product = node.op_type in ("Gemm", "MatMul") and dequantised.issuperset(node.input[:2])
        if is_product and (name := node.output[0]) in has_float_reader:
            low, high = min(ranges[name][0], 0), max(ranges[name][1], 0)
            scale = (high - low) / 255 or 1
            exact, levels, *grid = (f"{name}~{it}" for it in ("exact", "levels", "step", "zero"))
            step, zero = np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)
            graph.initializer.append(numpy_helper.from_array(step, grid[0]))
            graph.initializer.append(numpy_helper.from_array(zero, grid[1]))
            node.output[0] = exact
            nodes.append(helper.make_node("QuantizeLinear", [exact, *grid], [levels]))
            nodes.append(helper.make_node("DequantizeLinear", [levels, *grid], [name]))
    del graph.node[:]
    graph.node.extend(nodes)
