"""Finds what can be taken out of an ONNX graph: residual blocks, and layers' channels."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import onnx

from edgefleet_builder.graph.portable import attributes_of
from edgefleet_builder.graph.rewrites import ELEMENTWISE
from edgefleet_builder.shrinking.resizing import drop_unused, shapes_of

# These treat each channel alike, and hold nothing that counts the channels.
CHANNELWISE = (
    "Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Identity",
    "MaxPool", "AveragePool", "GlobalAveragePool",
)  # fmt: skip


@dataclass(frozen=True)
class Block:
    """A residual block, which gives `shortcut` plus something that it works out from that."""

    output: str
    shortcut: str


def find_blocks(model: onnx.ModelProto) -> list[Block]:
    shapes, upstream = shapes_of(model), defaultdict[str, set[str]](set)
    blocks = []
    for node in model.graph.node:
        before = set(node.input).union(*(upstream[it] for it in node.input))
        upstream.update(dict.fromkeys(node.output, before))
        if node.op_type == "Add":
            for shortcut, branch in (node.input, node.input[::-1]):
                is_same = shapes.get(shortcut) == shapes.get(node.output[0], ())
                if is_same and shortcut in upstream[branch]:
                    blocks.append(Block(node.output[0], shortcut))
    return blocks


def without_blocks(source: onnx.ModelProto, blocks: Iterable[Block]) -> onnx.ModelProto:
    model, shortcuts = onnx.ModelProto(), {it.output: it.shortcut for it in blocks}
    model.CopyFrom(source)
    for node in (it for it in model.graph.node if it.output[0] in shortcuts):
        node.op_type, node.input[:] = "Identity", [shortcuts[node.output[0]]]
    drop_unused(model)
    return model


def fixed_layers(model: onnx.ModelProto) -> list[str]:
    """The outputs of the layers that must keep their channels.

    Those reach an output of the model, or an operator such as Split whose constants count them.
    """
    weights, shapes = {it.name: it for it in model.graph.initializer}, shapes_of(model)
    fixed = {it.name for it in (*model.graph.input, *model.graph.output)}

    def passes_channels_on(node: onnx.NodeProto) -> bool:
        if node.op_type in ELEMENTWISE:
            own = shapes.get(node.output[0], ())[1:2]
            return all(
                max(weights[it].dims, default=1) == 1
                if it in weights
                else shapes.get(it, ())[1:2] == own
                for it in node.input
            )
        if node.op_type == "Concat":
            return bool(attributes_of(node)["axis"] == 1)
        if node.op_type == "Flatten":
            return shapes.get(node.input[0], ())[2:] == (1, 1)
        if node.op_type == "Conv":
            return group_of(node) == shapes[node.input[0]][1] == shapes[node.output[0]][1]
        return node.op_type in CHANNELWISE or (node.op_type == "Resize" and len(node.input) == 3)

    def mixes_channels(node: onnx.NodeProto) -> bool:
        return node.op_type in ("Conv", "Gemm") and node.input[1] in weights and group_of(node) == 1

    count = -1
    while count != len(fixed):  # A fixed operand fixes the result, and so the other operands.
        count = len(fixed)
        for node in (it for it in reversed(model.graph.node) if not mixes_channels(it)):
            tied = [*node.output, *(it for it in node.input if it and it not in weights)]
            reached = node.output if node.op_type == "Concat" else tied
            if not passes_channels_on(node) or fixed.intersection(reached):
                fixed.update(tied)
    layers = (it for it in model.graph.node if it.op_type in ("Conv", "Gemm"))
    return [it.output[0] for it in layers if it.output[0] in fixed]


def group_of(node: onnx.NodeProto) -> int:
    return int(attributes_of(node).get("group", 1))
