"""Checks a model's files against the limits in a target's profile."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import onnx
from onnx import TensorProto, numpy_helper

from edgefleet_builder.formats import Contents, file_format
from edgefleet_builder.graph.portable import attributes_of
from edgefleet_targets.profiles import Limits


def violations(files: Sequence[Path], limits: Limits) -> list[str]:
    contents = file_format(files[0]).describe(files[0])
    found = [*_operators(contents, limits), *_versions(contents, limits)]
    if limits.static_shapes:
        found += [f"The input {name!r} has an open dimension." for name in contents.open_inputs]
    needed = (sum(file.stat().st_size for file in files) + contents.working_bytes) / 2**20
    if limits.memory_mb is not None and needed > limits.memory_mb:
        found.append(f"The model needs {needed:.1f} MB, and the target has {limits.memory_mb} MB.")
    if limits.tensorrt_qdq:
        found += _tensorrt_violations(files[0])
    return found


def _operators(contents: Contents, limits: Limits) -> Iterator[str]:
    for operator, node in contents.operators.items():
        allowed, denied = (
            any(fnmatchcase(operator, pattern) for pattern in patterns)
            for patterns in (limits.operators, limits.unsupported_operators)
        )
        if denied or not allowed:
            yield f"The target cannot run the operator {operator}, at the node {node!r}."


def _versions(contents: Contents, limits: Limits) -> Iterator[str]:
    for what, used, most in (
        ("opset", contents.opset, limits.opset),
        ("IR version", contents.ir_version, limits.ir_version),
    ):
        if used and most and used > most:
            yield f"The model has {what} {used}, and the target reads up to {most}."


def _tensorrt_violations(path: Path) -> list[str]:
    """Names the first node that breaks each of TensorRT's rules for Q/DQ nodes."""
    graph = onnx.load(path).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    weights = set(constants)
    broken: dict[str, str] = {}
    for node in graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            if node.input[0] in weights:
                weights.add(node.output[0])
            if rule := _broken_tensorrt_rule(node, constants, is_weight=node.input[0] in weights):
                broken.setdefault(rule, node.name or node.output[0])
    return [f"TensorRT needs {rule}, unlike the node {name!r}." for rule, name in broken.items()]


def _broken_tensorrt_rule(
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
