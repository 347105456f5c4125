"""Gives each channel of an activation a scale of its own, where the weights can take it back.

An integer kernel has one scale for its whole input, and the channels of a small network differ a
hundredfold in range. A depthwise convolution treats each channel apart, so it loses nothing if they
are scaled first and its weights undo that.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from edgefleet_builder.backends.onnx_runtime.graph import FloatGraph, store, weights_of
from edgefleet_builder.formats.onnx_file import all_nodes
from edgefleet_builder.graph.layers import Layer
from edgefleet_builder.graph.portable import attributes_of
from edgefleet_builder.graph.ranges import Range

TOP = 255
EARLY = 0.1  # Of the layers.

Vector = NDArray[Any]


class Margin(NamedTuple):
    """How far a channel's range goes past what the calibration data used."""

    factor: float
    least: float


# Early channels respond to edges and colours, which any data has, and they need every level.
# A later one may respond to things that the calibration data lacks.
TIGHT, WIDE = Margin(1, 0.01), Margin(2, 2)


class Channels:
    """A float model whose channels are being scaled. Both it and `ranges` are changed."""

    def __init__(self, model: onnx.ModelProto, graph: FloatGraph, ranges: dict[str, Range]) -> None:
        self.model, self.ranges, self.weights = model, ranges, weights_of(model)
        self._statistics = graph.statistics
        early = graph.layers[: math.ceil(EARLY * len(graph.layers))]
        self._early = {name for it in early for op in (it.core, *it.others) for name in op.outputs}
        self.readers = defaultdict[str, list[NodeProto]](list)
        for node in all_nodes(model.graph):
            for name in node.input:
                self.readers[name].append(node)
        for value in model.graph.output:
            self.readers[value.name].append(NodeProto())

    def is_conv(self, node: NodeProto) -> bool:
        """Whether it is a convolution with weights that no other node uses."""
        own = (name in self.weights and len(self.readers[name]) == 1 for name in node.input[1:])
        return node.op_type == "Conv" and all(own)

    def is_depthwise(self, node: NodeProto) -> bool:
        groups = attributes_of(node).get("group", 1)
        return self.is_conv(node) and groups > 1 == self.weights[node.input[1]].dims[1]

    def reach(self, name: str) -> tuple[Vector, Vector]:
        """Each channel's range, which is never wider than the whole tensor's."""
        seen, (lowest, highest) = self._statistics[name], self.ranges[name]
        factor, least = TIGHT if name in self._early else WIDE
        low = np.minimum(factor * seen.channel_lows, -least)
        high = np.maximum(factor * seen.channel_highs, least)
        return np.maximum(low, lowest), np.minimum(high, highest)

    def multiply(self, conv: NodeProto, factors: Vector) -> None:
        """Scales the weights of each output channel, which leaves their INT8 levels the same."""
        value = numpy_helper.to_array(weight := self.weights[conv.input[1]])
        store(weight, (value.T * factors.repeat(len(value) // len(factors))).T)

    def expect_scaled(
        self, name: str, readers: Sequence[NodeProto], *, symmetric: bool = False
    ) -> tuple[Vector, Range]:
        """Changes depthwise layers to take this tensor divided by the scales that it returns.

        The channels must share a zero point, because padding has that value.
        """
        low, high = self.reach(name)
        zeros = np.array([[TOP / 2]]) if symmetric else np.arange(TOP)[:, None]
        options = np.maximum(high / (TOP - zeros), -low / np.maximum(zeros, 1e-3)).clip(1e-8)
        best = int(np.log(options).sum(axis=1).argmin())
        scales, zero = options[best].astype(np.float32), float(zeros[best, 0])
        for reader in readers:
            self.multiply(reader, scales)
        return scales, (-zero, TOP - zero)


def scale_float_inputs(
    channels: Channels, layers: Sequence[Layer], *, symmetric: bool
) -> list[Layer]:
    """Puts a multiplication before each of these layers that is depthwise and takes floats.

    Returns the layers with their new inputs. With `symmetric`, as for TensorRT, all take floats.
    """
    graph, changed = channels.model.graph, []
    integers = {name for it in layers for op in (it.core, *it.others) for name in op.outputs}
    for layer in layers:
        at, conv = next(it for it in enumerate(graph.node) if it[1].name == layer.name)
        takes_floats = symmetric or conv.input[0] not in integers
        if takes_floats and channels.is_depthwise(conv) and conv.input[0] in channels.ranges:
            name, scaled = conv.input[0], f"{conv.output[0]}~in"
            scales, channels.ranges[scaled] = channels.expect_scaled(
                name, [conv], symmetric=symmetric
            )
            axes = len(channels.weights[conv.input[1]].dims) - 2
            factors = (1 / scales).reshape(-1, *[1] * axes)
            graph.initializer.append(numpy_helper.from_array(factors, f"{scaled}k"))
            conv.input[0] = scaled
            graph.node.insert(at, helper.make_node("Mul", [name, f"{scaled}k"], [scaled]))
            layer = Layer(replace(layer.core, inputs=(scaled,)), layer.others)
        changed.append(layer)
    return changed
