"""Quantises to INT8 in Q/DQ form with ONNX Runtime's quantiser, using the builder's ranges."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from edgefleet_builder.backends.onnx_runtime.graph import WEIGHTED, output_axis, store, weights_of
from edgefleet_builder.errors import refuse_on_error
from edgefleet_builder.formats.onnx_file import all_nodes, value_infos
from edgefleet_builder.graph.layers import Layer, Op
from edgefleet_builder.graph.portable import attributes_of
from edgefleet_builder.graph.ranges import Range

NARROW_LEVELS = 64
ACTIVATIONS = ("int8", "uint8", "symmetric")
# Between convolutions, the operators that have an integer kernel or only move values.
INTEGER_OPERATORS = frozenset(
    {"Add", "Clip", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Relu", "Sigmoid"}
    | {"AveragePool", "Flatten", "MaxPool", "Reshape", "Resize", "Slice", "Split", "Transpose"}
)
# The integer kernels of matrix products can give floats, so logits keep their resolution.
CPU_OPTIONS = {"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]}
# TensorRT fuses what follows a layer itself, and takes no zero point and no integer bias.
TENSORRT_OPTIONS = {
    "ActivationSymmetric": True,
    "QuantizeBias": False,
    "AddQDQPairToWeight": True,
    "OpTypesToExcludeOutputQuantization": list(WEIGHTED),
    "QDQOpTypePerChannelSupportToAxis": {"Conv": 0, "ConvTranspose": 1},
}
SUFFIXES = {
    "_QuantizeLinear_Input": "~f",
    "_QuantizeLinear_Output": "~q",
    "_DequantizeLinear_Output": "~d",
    "_quantized": "~i",
    "_scale": "~s",
    "_zero_point": "~z",
}
_ADDED = re.compile("|".join(SUFFIXES))


def quantise(
    model: onnx.ModelProto,
    layers: Sequence[Layer],
    ranges: Mapping[str, Range],
    activations: str,
    narrow: Collection[str] = (),
) -> onnx.ModelProto:
    """Returns the model with the given layers quantised. `model` is changed.

    The weights of the nodes that `narrow` names get 7 bits.
    """
    for_tensorrt = activations == "symmetric"
    ops = [op for layer in layers for op in _ops_to_quantise(layer, whole_layer=not for_tensorrt)]
    ops = [op for op in ops if all(name in ranges for name in (*op.inputs, *op.outputs))]
    # A term that is computed from shapes alone, such as DETR's positions, has no range.
    has_values = ranges.keys() | weights_of(model).keys()
    unranged = {
        node.name
        for node in model.graph.node
        if node.op_type in ("Add", "Concat", "Mul") and not has_values.issuperset(node.input)
    }
    ops = [op for op in ops if op.name not in unranged]
    if not ops:  # The quantiser takes an empty list to mean every node.
        return model
    ranges = {**ranges, **_joined_ranges(model, ops, ranges)}
    needed = {
        name: tuple(np.array(end, np.float32) for end in ranges[name])
        for op in ops
        for name in (*op.inputs, *op.outputs)
    }
    ends = {value.name for value in (*model.graph.input, *model.graph.output)}
    model.graph.value_info.extend(v for v in value_infos(model).values() if v.name not in ends)
    known = {name for node in all_nodes(model.graph) for name in (*node.input, *node.output)}
    names = {op.name for op in ops}.intersection(narrow)
    weights = weights_of(model)
    seven_bits = {
        node.input[1]: [
            {"axis": output_axis(node) % len(weights[node.input[1]].dims), "reduce_range": True}
        ]
        for node in model.graph.node
        if node.name in names
    }
    overrides: dict[str, Any] = {"TensorQuantOverrides": seven_bits}
    add_infer_metadata(model)
    with refuse_on_error("ONNX Runtime cannot quantise the model"):
        quantiser = QDQQuantizer(
            model,
            per_channel=True,
            reduce_range=False,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QUInt8 if activations == "uint8" else QuantType.QInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, needed),
            nodes_to_quantize={op.name for op in ops},
            nodes_to_exclude=[],
            op_types_to_quantize={op.kind for op in ops},
            extra_options=TENSORRT_OPTIONS if for_tensorrt else CPU_OPTIONS | overrides,
        )
        model = quantiser.quantize_model()
        quantiser.model.topological_sort()
    if for_tensorrt:
        _round_float_weights(model)
    _shrink(model, known)
    return model


def drop_unused_constants(graph: onnx.GraphProto) -> None:
    used = {name for node in all_nodes(graph) for name in node.input}
    used |= {value.name for value in graph.output}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]


def saturating(model: onnx.ModelProto) -> set[str]:
    """The nodes whose 8-bit products x86 without VNNI adds in pairs, in only 16 bits.

    A depthwise convolution has a kernel of its own, which does not.
    """
    weights = weights_of(model)
    return {
        node.name
        for node in model.graph.node
        if node.op_type in WEIGHTED and (weight := weights.get(node.input[1])) is not None
        if not (
            node.op_type == "Conv"
            and attributes_of(node).get("group", 1) == weight.dims[0] > 1 == weight.dims[1]
        )
    }


def _ops_to_quantise(layer: Layer, *, whole_layer: bool) -> list[Op]:
    # After a matrix product, as in a transformer, sums hold outliers and gain no speed.
    if whole_layer and "Conv" in layer.core.kind:
        return [layer.core, *(op for op in layer.others if op.kind in INTEGER_OPERATORS)]
    return [layer.core]


def _joined_ranges(
    model: onnx.ModelProto, ops: Sequence[Op], ranges: Mapping[str, Range]
) -> dict[str, Range]:
    """Gives what only a Concat reads that node's range, so it is copied and not rounded again.

    A Relu or a Clip keeps its own, because the quantiser lets its range do its work.
    """
    uses = Counter(name for node in all_nodes(model.graph) for name in node.input)
    free = {op.outputs[0] for op in ops if op.kind in ("Add", "Conv", "LeakyRelu", "Mul")}
    joins = [op for op in ops if op.kind == "Concat"]
    return {
        name: ranges[op.outputs[0]]
        for op in joins
        for name in op.inputs
        if name in free and uses[name] == 1
    }


def _round_float_weights(model: onnx.ModelProto) -> None:
    """Sets each float weight to exactly float32(q) * scale, so that it can be sent as q."""
    weights = weights_of(model)
    for node in model.graph.node:
        if node.op_type == "QuantizeLinear" and node.input[0] in weights:
            weight, scale = (numpy_helper.to_array(weights[name]) for name in node.input[:2])
            shape = [1] * weight.ndim
            shape[attributes_of(node).get("axis", 1) if scale.ndim else 0] = -1
            scale = scale.reshape(shape)
            levels: Any = np.rint(weight / scale).clip(-127, 127).astype(np.int8)
            store(weights[node.input[0]], levels.astype(np.float32) * scale)


def _shrink(model: onnx.ModelProto, known: set[str]) -> None:
    """Removes or shortens names, shapes and lists of numbers: a tenth of a small model's file."""
    graph = model.graph
    weights = weights_of(model)
    for node in graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            node.ClearField("name")
            stored = weights.get(node.input[0])
            if stored is not None and stored.data_type == onnx.TensorProto.INT32:
                del node.input[2:]  # The zero point of a bias is always zero.
    for tensor in graph.initializer:
        if not tensor.raw_data:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    _shorten_names(graph, known)
    del graph.value_info[:]
    del model.metadata_props[:]


def _shorten_names(graph: onnx.GraphProto, known: set[str]) -> None:
    """Shortens the names of the tensors that the quantiser added, which are not in `known`."""

    def shorter(name: str) -> str:
        return name if name in known else _ADDED.sub(lambda at: SUFFIXES[at[0]], name)

    for node in all_nodes(graph):
        node.input[:], node.output[:] = map(shorter, [*node.input]), map(shorter, [*node.output])
    for tensor in graph.initializer:
        tensor.name = shorter(tensor.name)
