"""Converts a model to FP16. The inputs, outputs and nodes after the last layers stay in FP32."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization.onnx_model import ONNXModel
from onnxruntime.transformers.float16 import convert_float_to_float16

from edgefleet_builder.backends.onnx_runtime.graph import FloatGraph, store, weights_of
from edgefleet_builder.errors import refuse_on_error
from edgefleet_builder.formats.onnx_file import all_nodes
from edgefleet_builder.graph.layers import Op

# Half of the largest FP16, because live inputs will go further than the calibration data did.
SAFE_MAGNITUDE = 32_752


def choose_ops(graph: FloatGraph) -> tuple[list[Op], list[str]]:
    """Returns the operators to compute in FP16, and the layers whose values would overflow it."""
    ops: list[Op] = []
    overflowing = []
    for layer in graph.layers:
        members = (layer.core, *layer.others)
        seen = [graph.statistics.get(name) for op in members for name in (*op.inputs, *op.outputs)]
        if any(abs(end) > SAFE_MAGNITUDE for s in seen if s for end in s.range("minmax")):
            overflowing.append(layer.name)
        else:
            ops += members
    return ops, overflowing


def convert(model: onnx.ModelProto, ops: list[Op]) -> onnx.ModelProto:
    _give_constant_outputs_a_node(model.graph)
    names = {op.name for op in ops}
    others = [node.name for node in model.graph.node if node.name not in names]
    with refuse_on_error("ONNX Runtime cannot convert the model to FP16"):
        model = convert_float_to_float16(model, keep_io_types=True, node_block_list=others)
        ONNXModel(model).topological_sort()
    _remove_round_trips(model.graph, {*names, *others})
    del model.graph.value_info[:]
    return model


def _give_constant_outputs_a_node(graph: onnx.GraphProto) -> None:
    """Such as a detector's anchors. The converter takes each output to come from a node."""
    outputs = {it.name for it in graph.output}
    for tensor in graph.initializer:
        if (name := tensor.name) in outputs:
            tensor.name = f"{name}.constant"
            graph.node.append(helper.make_node("Identity", [tensor.name], [name], f"{name}.output"))


def _remove_round_trips(graph: onnx.GraphProto, original: set[str]) -> None:
    """Removes the casts to FP16 and back that the converter puts between two FP32 nodes."""
    casts = [n for n in graph.node if n.op_type == "Cast" and n.name not in original]
    sources = {n.output[0]: n.input[0] for n in casts if n.attribute[0].i == TensorProto.FLOAT16}
    for node in casts:
        if node.input[0] in sources:
            node.op_type, node.input[0] = "Identity", sources[node.input[0]]
            del node.attribute[:]
    read = {name for node in all_nodes(graph) for name in node.input}
    for node in casts:
        if node.output[0] in sources.keys() - read:
            graph.node.remove(node)


def emulate(model: onnx.ModelProto, graph: FloatGraph, ops: list[Op]) -> onnx.ModelProto:
    """Returns an FP32 model that rounds to FP16 wherever a GPU would.

    It is needed for scoring, because a CPU runs an FP16 file in FP32 throughout.
    """
    names, weights = {op.name for op in ops}, weights_of(model)
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if node.name not in names:
            continue
        for tensor in (weights[name] for name in node.input if name in weights):
            if tensor.data_type == TensorProto.FLOAT and node.op_type != "Resize":
                value = numpy_helper.to_array(tensor)
                rounded = value.clip(-2 * SAFE_MAGNITUDE, 2 * SAFE_MAGNITUDE).astype(np.float16)
                store(tensor, rounded)
        for index, name in enumerate(node.output):
            if name in graph.statistics:
                node.output[index], half = f"{name}.exact", f"{name}.half"
                nodes += [
                    helper.make_node("Cast", [node.output[index]], [half], to=TensorProto.FLOAT16),
                    helper.make_node("Cast", [half], [name], to=TensorProto.FLOAT),
                ]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model
