"""Rewrites an ONNX graph into the form that calibration and the quantisers need."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from edgefleet_builder.formats.onnx_file import all_nodes, shape_of, value_infos
from edgefleet_targets.tensors import Tensors

TYPE_ATTRIBUTES = ("to", "dtype")

ELEMENTWISE = ("Add", "Div", "Max", "Min", "Mul", "Sub")


def to_fp32(graph: onnx.GraphProto, old: int = TensorProto.FLOAT16) -> None:
    """Converts a graph of another float type to FP32, from which every quantiser starts.

    That covers its weights, casts, inputs and outputs, and those of the graphs inside it.
    """
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == old:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(it.t for it in attributes)):
        if tensor.data_type == old:
            wide = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    for attribute in attributes:
        if attribute.name in TYPE_ATTRIBUTES and attribute.i == old:
            attribute.i = TensorProto.FLOAT
        elif attribute.HasField("g"):
            to_fp32(attribute.g, old)


def widened(inputs: Tensors) -> Tensors:
    """Returns the source's inputs with FP16 converted to FP32, as the widened graph takes them."""
    return {
        name: value.astype(np.float32) if value.dtype == np.float16 else value
        for name, value in inputs.items()
    }


def shrink_broadcast_constants(model: onnx.ModelProto) -> bool:
    """Undoes broadcasting that an exporter, such as JAX's, has written out in full.

    A constant with an activation's whole shape makes the file large. It also hides a batch
    normalisation or a ReLU from the rewrites that would fuse it with its convolution.

    Returns whether anything changed. The model computes the same.
    """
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
