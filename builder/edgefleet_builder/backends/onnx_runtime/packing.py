"""Stores the weights of float layers in 8 bits. A runtime widens them once, as it loads."""

from collections.abc import Collection

import onnx
from onnx import TensorProto, helper, numpy_helper

from edgefleet_builder.backends.onnx_runtime.graph import WEIGHTED, output_axis, weights_of
from edgefleet_builder.graph.weights import LEAST_PACKED, packed


def pack_weights(model: onnx.ModelProto, layers: Collection[str]) -> None:
    """Uses Cast and Mul, which every version folds. DequantizeLinear would run for each input."""
    graph, weights, widening = model.graph, weights_of(model), []
    for node in graph.node:
        if node.name not in layers or node.op_type not in WEIGHTED:
            continue
        if (stored := weights.pop(name := node.input[1], None)) is None:
            continue
        if (weight := numpy_helper.to_array(stored)).size < LEAST_PACKED:
            continue
        levels, scale = packed(weight, output_axis(node))
        stored.CopyFrom(numpy_helper.from_array(levels, f"{name}~p"))
        graph.initializer.append(numpy_helper.from_array(scale, f"{name}~ps"))
        widening += [
            helper.make_node("Cast", [f"{name}~p"], [f"{name}~pf"], to=TensorProto.FLOAT),
            helper.make_node("Mul", [f"{name}~pf", f"{name}~ps"], [name]),
        ]
    for node in reversed(widening):
        graph.node.insert(0, node)
