"""Makes FP32 of an FP16 model, because calibration and every quantiser start from FP32."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from edgefleet_targets.tensors import Tensors

TYPE_ATTRIBUTES = ("to", "dtype")


def widen(graph: onnx.GraphProto) -> None:
    """Its weights, casts, inputs and outputs, and those of the graphs inside it."""
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(it.t for it in attributes)):
        if tensor.data_type == TensorProto.FLOAT16:
            wide = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    for attribute in attributes:
        if attribute.name in TYPE_ATTRIBUTES and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
        elif attribute.HasField("g"):
            widen(attribute.g)


def widened(inputs: Tensors) -> Tensors:
    """The source's inputs, as its widened graph takes them."""
    return {
        name: value.astype(np.float32) if value.dtype == np.float16 else value
        for name, value in inputs.items()
    }
