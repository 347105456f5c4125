"""Stores the weights of float layers in 8 bits. OpenVINO widens them as it compiles the model."""

from typing import Any

import numpy as np
from openvino import opset13

from edgefleet_builder.graph.weights import LEAST_PACKED, packed

# The axes of each operator's weights that its output channels lie along.
_OUTPUT_AXES = {"Convolution": (0,), "GroupConvolution": (0, 1), "ConvolutionBackpropData": (1,)}


def pack_weights(model: Any) -> None:
    """Leaves matrix products alone: their weights would be widened anew for each input."""
    for node in model.get_ordered_ops():
        if (axes := _OUTPUT_AXES.get(node.get_type_name())) is None:
            continue
        source = node.input_value(1).get_node()
        if (
            source.get_type_name() != "Constant"
            or (weight := source.get_data()).size < LEAST_PACKED
        ):
            continue
        levels, scale = packed(weight, *axes)
        widened = opset13.convert(opset13.constant(levels), np.float32)
        node.input(1).replace_source_output(opset13.multiply(widened, scale).output(0))
