"""Restates what Rockchip's toolkit would fail on, or misread, in a model in Q/DQ form."""

import numpy as np
import onnx
from onnx import numpy_helper

from edgefleet_builder.backends.onnx_runtime.graph import WEIGHTED, weights_of


def restate(model: onnx.ModelProto, source: onnx.ModelProto) -> None:
    """Changes `model`, which was quantised from `source`."""
    _restore_activations(model, source)
    graph, weights = model.graph, weights_of(model)
    maker = {name: node for node in graph.node for name in node.output}
    for node in graph.node:
        node.name = node.name or node.output[0]
        if node.op_type == "DequantizeLinear" and len(node.input) == 2:  # It needs a zero point.
            dtype = numpy_helper.to_array(weights[node.input[0]]).dtype
            zeros = np.zeros(weights[node.input[1]].dims, dtype)
            node.input.append(f"{node.output[0]}~zero")
            graph.initializer.append(numpy_helper.from_array(zeros, node.input[2]))
        # A float layer that read a rounded tensor would make it FP16 for the INT8 layers too.
        if node.op_type in WEIGHTED and node.input[1] in weights:
            before = maker.get(node.input[0])
            if before and before.op_type == "DequantizeLinear" and before.input[0] in maker:
                node.input[0] = maker[before.input[0]].input[0]
    for kind in ("DequantizeLinear", "QuantizeLinear"):
        read = {name for it in graph.node for name in it.input} | {it.name for it in graph.output}
        for node in [it for it in graph.node if it.op_type == kind and it.output[0] not in read]:
            graph.node.remove(node)


def _restore_activations(model: onnx.ModelProto, source: onnx.ModelProto) -> None:
    """Puts back each Relu and Clip that the quantiser left to the ends of a range.

    The toolkit joins a convolution to the addition after it, and the range between them is lost.
    """
    clamps = {it.output[0]: it for it in source.graph.node if it.op_type in ("Relu", "Clip")}
    bounds, nodes = weights_of(source), []
    for node in model.graph.node:
        nodes.append(node)
        clamp = clamps.get(name := node.output[0])
        if clamp is None or node.op_type in (clamp.op_type, "DequantizeLinear"):
            continue
        node.output[0] = clamp.input[0] = f"{name}~open"
        for index, bound in enumerate(clamp.input):
            if bound in bounds:
                clamp.input[index] = f"{name}~bound{index}"
                value = numpy_helper.to_array(bounds[bound])
                model.graph.initializer.append(numpy_helper.from_array(value, clamp.input[index]))
        nodes.append(clamp)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
