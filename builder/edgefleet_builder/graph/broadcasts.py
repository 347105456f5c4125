"""Undoes broadcasting that an exporter has spelt out, as JAX's does.

A constant of an activation's whole shape swells the file, and hides a batch normalisation or a
ReLU from the rewrites that would fuse it with its convolution.
"""

import onnx
from onnx import numpy_helper

from edgefleet_builder.formats.onnx_file import all_nodes, shape_of, value_infos

ELEMENTWISE = ("Add", "Div", "Max", "Min", "Mul", "Sub")


def narrow_constants(model: onnx.ModelProto) -> bool:
    """Whether it changed anything. The model computes the same."""
    graph, values = model.graph, value_infos(model)
    weights, narrowed = {tensor.name: tensor for tensor in graph.initializer}, set()
    for node in graph.node:
        if node.op_type not in ELEMENTWISE or len(node.input) != 2:
            continue
        place = int(node.input[1] in weights)
        constant, other = weights.get(node.input[place]), node.input[1 - place]
        if not constant or other not in values or len(constant.dims) != 4:
            continue
        whole = numpy_helper.to_array(constant)
        if whole.shape != shape_of(values[other]):
            continue
        for part in (whole[:1, :1, :1, :1], whole[:1, :, :1, :1], whole[:1, :1, :1, :]):
            if part.size < whole.size and (whole == part).all():
                narrowed.add(constant.name)
                if node.op_type == "Max" and not part.any():
                    node.op_type, node.input[:] = "Relu", [other]
                else:
                    node.input[place] = f"{node.output[0]}.operand"
                    graph.initializer.append(numpy_helper.from_array(part, node.input[place]))
                break
    for name in narrowed - {name for node in all_nodes(graph) for name in node.input}:
        graph.initializer.remove(weights[name])
    return bool(narrowed)
