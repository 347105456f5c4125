"""Runs each Swish after an INT8 convolution as one operator, with a scale for each channel.

ONNX Runtime alone rounds a convolution's output with one scale, then looks up a sigmoid, and then
multiplies. That takes longer than the convolution. It also loses most of a YOLO's accuracy, whose
channels differ a hundredfold in range. Here each channel fills the 8 bits before the Swish, and
after it too where depthwise convolutions follow, whose weights can take the scales back.

The model holds the operator as a function of standard ones, so any runtime gives the same answers.
Edgefleet's puts a kernel in its place.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from edgefleet_builder.backends.onnx_runtime.channels import TOP, Channels, Vector
from edgefleet_builder.backends.onnx_runtime.graph import store, weights_of
from edgefleet_builder.formats.onnx_file import opset_of, value_infos
from edgefleet_builder.graph.layers import Layer

DOMAIN = "edgefleet"
FIRST_IR_WITH_FUNCTIONS = 8


@dataclass(frozen=True)
class Scales:
    before: Vector
    zeros: Vector  # Unsigned.
    after: Vector | None  # Without these, the output has the quantiser's one scale.
    output: onnx.ValueInfoProto


def spread(channels: Channels, layers: Sequence[Layer]) -> dict[str, Scales]:
    """Scales the weights and ranges around each Swish of these layers.

    Until `fuse` is given the result, the model has a mere product for each, and answers wrongly.
    """
    values, ranges, found = value_infos(channels.model), channels.ranges, dict[str, Scales]()
    for conv, gate, product in list(_find(channels, layers)):
        source, output = conv.output[0], product.output[0]
        if not {source, output} <= ranges.keys() or not values[output].type.tensor_type.shape.dim:
            continue
        low, high = channels.reach(source)
        before = (np.where(high > low, high - low, 1) / TOP).astype(np.float32)
        zeros, bias = np.rint(-low / before), channels.weights[conv.input[2]]
        channels.multiply(conv, 1 / before)
        store(bias, numpy_helper.to_array(bias) / before + zeros)
        ranges[source], after = (0, TOP), None
        if (readers := channels.readers[output]) and all(map(channels.is_depthwise, readers)):
            after, ranges[output] = channels.expect_scaled(output, readers)
        product.input[:] = [source, source]
        channels.model.graph.node.remove(gate)
        found[product.name] = Scales(before, zeros, after, values[output])
    return found


def fuse(model: onnx.ModelProto, found: Mapping[str, Scales]) -> None:
    """Replaces each product that `spread` left, with the conversions around it."""
    graph, weights = model.graph, weights_of(model)
    giver = {name: node for node in graph.node for name in node.output}
    taker = {node.input[0]: node for node in graph.node if node.input}
    replaced: dict[str, list[NodeProto]] = {}
    for number, product in enumerate(it for it in graph.node if it.name in found):
        widen, narrow = giver[product.input[0]], taker[product.output[0]]
        is_signed = weights[narrow.input[2]].data_type == TensorProto.INT8
        nodes = _nodes(model, f"~{number}", found[product.name], widen, narrow, is_signed=is_signed)
        replaced |= {widen.output[0]: [], product.output[0]: [], narrow.output[0]: nodes}
    kept = [it for node in graph.node for it in replaced.get(node.output[0], [node])]
    del graph.node[:]
    graph.node.extend(kept)
    if names := sorted({node.op_type for node in kept if node.domain == DOMAIN}):
        model.functions.extend(function(name, opset_of(model)) for name in names)
        model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
        model.ir_version = max(model.ir_version, FIRST_IR_WITH_FUNCTIONS)


def function(name: str, opset: int) -> onnx.FunctionProto:
    """What the kernel computes. The channels come last."""
    return onnx.parser.parse_function(f"""
        <domain: "{DOMAIN}", opset_import: ["": {opset}]>
        {name} (levels, in_scales, in_zeros, out_scales, out_zero) => (result) {{
            wide = Cast<to = 1>(levels)
            wide_zeros = Cast<to = 1>(in_zeros)
            centred = Sub(wide, wide_zeros)
            x = Mul(centred, in_scales)
            gate = Sigmoid(x)
            y = Mul(x, gate)
            steps = Div(y, out_scales)
            one = Constant<value = float {{1}}>()
            result = QuantizeLinear(steps, one, out_zero)
        }}""")


def _nodes(
    model: onnx.ModelProto,
    prefix: str,
    scales: Scales,
    widen: NodeProto,
    narrow: NodeProto,
    *,
    is_signed: bool,
) -> list[NodeProto]:
    """The runtime's convolutions work with channels last too, so these transposes cancel theirs."""

    def constant(suffix: str, value: Vector) -> str:
        model.graph.initializer.append(numpy_helper.from_array(value, prefix + suffix))
        return prefix + suffix

    zeros = (scales.zeros - 128).astype(np.int8) if is_signed else scales.zeros.astype(np.uint8)
    after = narrow.input[1] if scales.after is None else constant("a", scales.after)
    inputs = [prefix, constant("b", scales.before), constant("z", zeros), after, narrow.input[2]]
    dimensions = scales.output.type.tensor_type.shape.dim
    order = [0, *range(2, len(dimensions)), 1]
    # A runtime cannot tell the shape that a kernel will give.
    model.graph.value_info.append(
        helper.make_tensor_value_info(
            result := f"{prefix}y",
            TensorProto.INT8 if is_signed else TensorProto.UINT8,
            [dimensions[axis].dim_value or None for axis in order],
        )
    )
    return [
        helper.make_node("Transpose", [widen.input[0]], [prefix], perm=order),
        helper.make_node("SwishS8" if is_signed else "SwishU8", inputs, [result], domain=DOMAIN),
        helper.make_node("Transpose", [result], narrow.output, perm=np.argsort(order).tolist()),
    ]


def _find(
    channels: Channels, layers: Sequence[Layer]
) -> Iterator[tuple[NodeProto, NodeProto, NodeProto]]:
    """Yields each convolution that only a Swish reads, with that Sigmoid and Mul."""
    members = {op.name for layer in layers for op in (layer.core, *layer.others)}
    for conv in channels.model.graph.node:
        users = sorted(channels.readers[conv.output[0]], key=lambda node: node.op_type)
        if channels.is_conv(conv) and [it.op_type for it in users] == ["Mul", "Sigmoid"]:
            product, gate = users
            is_whole = len(conv.input) == 3 and channels.readers[gate.output[0]] == [product]
            if is_whole and {conv.name, product.name} <= members:
                yield conv, gate, product
