"""FP16, with the inputs, the outputs and the decoding tail left in FP32."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization.onnx_model import ONNXModel
from onnxruntime.transformers.float16 import convert_float_to_float16

from builder.backends.onnx_runtime.graph import FloatGraph, store, weights_of
from builder.errors import refusing
from builder.graph.layers import Op

# Half of the largest FP16, because live inputs will go further than the calibration data did.
SAFE_MAGNITUDE = 32_752


def halved_ops(graph: FloatGraph) -> tuple[list[Op], list[str]]:
    """The operators to compute in FP16, and the layers whose values would overflow it."""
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


def halve(model: onnx.ModelProto, ops: list[Op]) -> onnx.ModelProto:
    names = {op.name for op in ops}
    others = [node.name for node in model.graph.node if node.name not in names]
    with refusing("ONNX Runtime cannot convert the model to FP16"):
        model = convert_float_to_float16(model, keep_io_types=True, node_block_list=others)
        ONNXModel(model).topological_sort()
    del model.graph.value_info[:]
    return model


def round_as_half(model: onnx.ModelProto, graph: FloatGraph, ops: list[Op]) -> onnx.ModelProto:
    """An FP32 model that rounds wherever a GPU would. A CPU runs FP16 files in FP32 throughout."""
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
