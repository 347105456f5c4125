"""The float graph from which every quantised artifact of an ONNX source starts."""

import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper, version_converter

from edgefleet_builder.errors import refuse_on_error
from edgefleet_builder.formats.onnx_file import (
    all_nodes,
    opset_of,
    real_inputs,
    shape_of,
    value_infos,
)
from edgefleet_builder.graph.classical import spell_out_scalers
from edgefleet_builder.graph.layers import Op, find_layers
from edgefleet_builder.graph.portable import (
    attributes_of,
    fix_inputs,
    load_with_weights,
    make_portable,
)
from edgefleet_builder.graph.ranges import Range, Statistics, choose_ranges
from edgefleet_builder.graph.rewrites import shrink_broadcast_constants, to_fp32, widened
from edgefleet_builder.job import Job
from edgefleet_targets.profiles import Limits

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
PER_CHANNEL_OPSET = 13
FETCHED_BYTES = 256 * 2**20  # The most activations to fetch in one run.


class FloatGraph:
    """A float ONNX model with its layers and calibration statistics.

    It never changes. The model is kept on disk, and `load` gives a copy to work on.
    """

    def __init__(self, job: Job, model: onnx.ModelProto) -> None:
        self._job = job
        self.path = job.new_folder() / "float.onnx"
        onnx.save(model, self.path)
        fix_inputs(model, job.reference.spec, one_sample=True)
        self.values = value_infos(model)
        self.ops = list(_ops(model, self.values))
        self.layers = find_layers(self.ops)

    def load(self, *, one_sample: bool = False) -> onnx.ModelProto:
        model = onnx.load(self.path)
        fix_inputs(model, self._job.reference.spec, one_sample=one_sample)
        return model

    @cached_property
    def statistics(self) -> dict[str, Statistics]:
        """Statistics over the calibration data, for each float tensor that a layer uses."""
        members = [op for layer in self.layers for op in (layer.core, *layer.others)]
        names = dict.fromkeys(name for op in members for name in (*op.inputs, *op.outputs))
        by_channel = {op.inputs[0] for op in members if op.kind in ("Conv", "Gemm") and op.inputs}
        gated = {name for op in members if op.kind == "Sigmoid" for name in op.inputs}
        by_channel |= gated & {op.outputs[0] for op in members if op.kind == "Conv"}
        found: dict[str, Statistics] = {}
        for group in self._groups([name for name in names if self.is_float(name)]):
            seen = {name: Statistics(1 if name in by_channel else None) for name in group}
            for tensors in self._activations(group):
                for name, tensor in zip(group, tensors, strict=True):
                    seen[name].add(tensor)
            found |= seen
        return found

    def ranges(self, method: str) -> dict[str, Range]:
        return self._job.shared(
            (self, method), lambda: choose_ranges(self.ops, self.statistics, method)
        )

    def is_float(self, name: str) -> bool:
        value = self.values.get(name)
        return value is not None and value.type.tensor_type.elem_type == TensorProto.FLOAT

    def _groups(self, names: list[str]) -> list[list[str]]:
        groups: dict[int, list[str]] = {}
        total = 0
        for name in names:
            total += 4 * abs(math.prod(shape_of(self.values[name])))
            groups.setdefault(total // FETCHED_BYTES, []).append(name)
        return list(groups.values())

    def _activations(self, names: list[str]) -> Iterator[list[NDArray[Any]]]:
        model = self.load()
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        with refuse_on_error("ONNX Runtime cannot calibrate the model"):
            session = _session(model, ort.SessionOptions())
            for inputs in self._job.calibration_inputs("calibrating", self._job.reference):
                yield session.run(names, widened(inputs))


def float_graph(job: Job) -> FloatGraph:
    return job.shared(FloatGraph, lambda: FloatGraph(job, _prepare(job)))


def simplify(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto:
    """Folds constants and batch normalisation, with rewrites that keep to standard operators."""
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(path := folder / "simplified.onnx")
    with refuse_on_error("ONNX Runtime cannot simplify the model"):
        _session(model, options)
    model = onnx.load(path)
    path.unlink()
    model.graph.initializer.sort(key=lambda tensor: tensor.name)  # Its order varies by run.
    del model.graph.value_info[:]
    return make_portable(model, Limits())


def weights_of(model: onnx.ModelProto) -> dict[str, TensorProto]:
    return {tensor.name: tensor for tensor in model.graph.initializer}


def output_axis(node: onnx.NodeProto) -> int:
    """The axis of a node's weights that its output channels lie along."""
    if node.op_type == "Conv" or attributes_of(node).get("transB"):
        return 0
    return 1 if node.op_type == "ConvTranspose" else -1


def store(tensor: TensorProto, value: NDArray[Any]) -> None:
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(value, np.float32), tensor.name))


def _session(model: onnx.ModelProto, options: Any) -> Any:
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _prepare(job: Job) -> onnx.ModelProto:
    job.progress.say("simplifying the graph")
    model = load_with_weights(job.source.path)
    to_fp32(model.graph)
    if opset_of(model) < PER_CHANNEL_OPSET:
        with refuse_on_error(f"ONNX cannot raise the model to opset {PER_CHANNEL_OPSET}"):
            model = version_converter.convert_version(model, PER_CHANNEL_OPSET)
    spell_out_scalers(model.graph)
    inputs = real_inputs(model)  # A weight that is also an input could not be folded.
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 7)
    fix_inputs(model, job.reference.spec, one_sample=False)
    model = simplify(model, job.scratch)
    if shrink_broadcast_constants(model):
        model = simplify(model, job.scratch)
    _name_nodes(model)
    _normalise_weights(model)
    return model


def _name_nodes(model: onnx.ModelProto) -> None:
    taken: set[str] = set()
    for node in model.graph.node:
        node.name = node.name or node.output[0]
        while node.name in taken:
            node.name += "_"
        taken.add(node.name)


def _normalise_weights(model: onnx.ModelProto) -> None:
    """Gives each layer a flat bias of its own, and each Gemm its output channels first."""
    weights = weights_of(model)
    uses = [name for node in model.graph.node for name in node.input]
    for node in model.graph.node:
        if node.op_type not in ("Conv", "Gemm") or node.input[1] not in weights:
            continue
        weight = weights[node.input[1]]
        if (
            node.op_type == "Gemm"
            and not attributes_of(node).get("transB")
            and uses.count(weight.name) == 1
        ):
            store(weight, numpy_helper.to_array(weight).T)
            kept = [attribute for attribute in node.attribute if attribute.name != "transB"]
            del node.attribute[:]
            node.attribute.extend([*kept, onnx.helper.make_attribute("transB", 1)])
        bias = node.input[2] if len(node.input) > 2 else ""
        is_row = bias in weights and weights[bias].dims[:-1] == [1]
        if is_row or (bias in weights and uses.count(bias) > 1):
            node.input[2] = f"{node.name}.own_bias"
            value = numpy_helper.to_array(weights[bias])
            value = value[0] if is_row else value
            model.graph.initializer.append(numpy_helper.from_array(value, node.input[2]))
    for name in set(uses) - {name for node in all_nodes(model.graph) for name in node.input}:
        model.graph.initializer.remove(weights[name])


def _ops(model: onnx.ModelProto, values: dict[str, onnx.ValueInfoProto]) -> Iterator[Op]:
    """Lists the operators that handle the data. Arithmetic on shapes is left out."""
    weights = weights_of(model)
    data = {value.name for value in model.graph.input}
    for node in model.graph.node:
        inputs = tuple(name for name in node.input if name in data)
        if not inputs or node.op_type in ("Shape", "Size"):
            continue
        data.update(node.output)
        count = macs = taken = given = 0
        weight = weights.get(node.input[1]) if node.op_type in WEIGHTED else None
        if weight is not None and weight.data_type == TensorProto.FLOAT:
            count = math.prod(weight.dims)
            macs = count * _uses_per_weight(node, values)
            taken, given = (
                abs(math.prod(shape_of(values[it]))) if it in values else 0
                for it in (node.input[0], node.output[0])
            )
        yield Op(node.name, node.op_type, inputs, tuple(node.output), count, macs, (taken, given))


def _uses_per_weight(node: onnx.NodeProto, values: dict[str, onnx.ValueInfoProto]) -> int:
    """Counts how many times the node uses each weight for one sample."""
    name = node.input[0] if node.op_type == "ConvTranspose" else node.output[0]
    shape = shape_of(values[name]) if name in values else ()
    return abs(math.prod(shape[2:] if "Conv" in node.op_type else shape[:-1]))
