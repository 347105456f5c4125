"""The rules that TensorRT's ONNX parser sets for QuantizeLinear and DequantizeLinear."""

from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx import TensorProto, numpy_helper

from edgefleet_builder.graph.portable import attributes_of


def tensorrt_violations(path: Path) -> list[str]:
    """The first node that breaks each rule."""
    graph = onnx.load(path).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    weights = set(constants)
    broken: dict[str, str] = {}
    for node in graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            if node.input[0] in weights:
                weights.add(node.output[0])
            if rule := _broken_rule(node, constants, is_weight=node.input[0] in weights):
                broken.setdefault(rule, node.name or node.output[0])
    return [f"TensorRT needs {rule}, unlike the node {name!r}." for rule, name in broken.items()]


def _broken_rule(
    node: onnx.NodeProto, constants: Mapping[str, TensorProto], *, is_weight: bool
) -> str | None:
    data, scale_name, zero_name = (*node.input, "")[:3]
    if data in constants and constants[data].data_type == TensorProto.INT32:
        return "each bias in float"
    if scale_name not in constants or zero_name not in constants:
        return "constant scales and zero points"
    scale, zero = (numpy_helper.to_array(constants[name]) for name in (scale_name, zero_name))
    if zero.dtype != "int8":
        return "signed 8-bit values"
    if zero.any():
        return "zero points of zero"
    if not (scale > 0).all():
        return "scales above zero"
    if scale.size > 1 and not is_weight:
        return "one scale for each activation"
    if scale.size > 1 and data in constants:
        channels = constants[data].dims[attributes_of(node).get("axis", 1)]
        return None if channels == scale.size else "one scale for each channel of a weight"
    return None
