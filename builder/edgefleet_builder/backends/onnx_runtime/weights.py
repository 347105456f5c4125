"""Equalisation and bias correction, which change float weights so that they quantise better."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from edgefleet_builder.backends import Recipe
from edgefleet_builder.backends.onnx_runtime.graph import FloatGraph, float_graph, store, weights_of
from edgefleet_builder.graph.layers import Layer
from edgefleet_builder.graph.portable import attributes_of
from edgefleet_builder.graph.ranges import Range
from edgefleet_builder.graph.weights import (
    LEAST_PACKED,
    LEVELS,
    avoid_bias_overflow,
    rounded_by_kernel,
    rounding_error,
)
from edgefleet_builder.job import Job

# f(s * x) = s * f(x) for any s above zero, channel by channel.
SCALE_PASSES_THROUGH = ("Relu", "LeakyRelu", "MaxPool")
MAX_DOUBLINGS = 6

Pair = tuple[onnx.NodeProto, onnx.NodeProto]


def graph_to_quantise(job: Job, equalise: bool) -> FloatGraph:
    plain = float_graph(job)
    return job.shared("equalised", lambda: FloatGraph(job, _equalise(plain))) if equalise else plain


def recipe_options_for(job: Job) -> list[str]:
    equalise = job.source.format == "onnx" and job.shared(
        "can equalise", lambda: any(_pairs(float_graph(job).load()))
    )
    return ["equalise", "correct_bias"] if equalise else ["correct_bias"]


def prepare_weights(
    model: onnx.ModelProto,
    graph: FloatGraph,
    layers: Sequence[Layer],
    ranges: Mapping[str, Range],
    *,
    correct_bias: bool,
    levels: float = LEVELS,
) -> None:
    """Adjusts the layers' weights and biases before they are quantised.

    Rounding the weights shifts each channel's mean. `correct_bias` rounds them with more care,
    and takes what is left out of the bias.
    """
    weights, names = weights_of(model), {layer.name for layer in layers}
    for node in model.graph.node:
        if node.name not in names or node.input[0] not in ranges or not _is_simple_layer(node):
            continue
        if len(node.input) < 3 or node.input[2] not in weights:
            continue
        weight, bias = (numpy_helper.to_array(weights[name]) for name in node.input[1:])
        if bias.shape != weight.shape[:1]:
            continue
        if correct_bias:
            groups, exact = attributes_of(node).get("group", 1), weight
            if levels % 1 == 0:  # Or the quantiser's levels are not these.
                weight = rounded_by_kernel(weight, levels)
            lost = (exact - weight + rounding_error(weight, levels)).reshape(
                groups, -1, weight.shape[1], weight[0, 0].size
            )
            means = graph.statistics[node.input[0]].channel_means.reshape(groups, -1)
            bias = bias + np.einsum("goik,gi->go", lost, means).ravel()
            store(weights[node.input[2]], bias)
        store(weights[node.input[1]], avoid_bias_overflow(weight, bias, ranges[node.input[0]]))


def unshare_weights(model: onnx.ModelProto, layers: Sequence[Layer]) -> None:
    """Gives each of these layers weights of its own, as the heads of a detector may share them.

    ONNX Runtime cannot load shared 8-bit weights where it must keep products from saturating.
    """
    weights, names, seen = weights_of(model), {layer.name for layer in layers}, set[str]()
    for node in (it for it in model.graph.node if it.name in names and len(it.input) > 1):
        if (name := node.input[1]) in seen and name in weights:
            (own := model.graph.initializer.add()).CopyFrom(weights[name])
            node.input[1] = own.name = f"{node.output[0]}~w"
        seen.add(name)


def prepare_packing(model: onnx.ModelProto, graph: FloatGraph, recipe: Recipe) -> None:
    """Corrects the float layers whose weights will be stored in 8 bits, as if quantised."""
    if recipe.pack_floats and recipe.correct_bias:
        left = (it for it in graph.layers if it.name in recipe.float_layers)
        layers = [it for it in left if it.core.weights >= LEAST_PACKED]
        prepare_weights(model, graph, layers, graph.ranges(recipe.calibration), correct_bias=True)


def _is_simple_layer(node: onnx.NodeProto) -> bool:
    """Whether the node computes weights times input plus bias, with output channels first."""
    given = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0} | attributes_of(node)
    plain = given["alpha"] == given["beta"] == given["transB"] == 1 and not given["transA"]
    return node.op_type == "Conv" or (node.op_type == "Gemm" and plain)


def _equalise(graph: FloatGraph) -> onnx.ModelProto:
    """Returns the model with the ranges of its channels made more alike.

    Around a depthwise convolution, channels differ widely in range but share one scale.

    The first layer of each pair grows its small channels, and the second shrinks them again.
    The factors are powers of two, so the float model gives exactly the same answers.
    """
    model = graph.load()
    weights = weights_of(model)
    for first, second in _pairs(model):
        if not {first.name, second.name} <= {layer.name for layer in graph.layers}:
            continue
        peaks = graph.statistics[second.input[0]].channel_peaks
        weight = numpy_helper.to_array(weights[second.input[1]])
        depthwise = weight.shape[1] == 1
        room = (
            np.log2(peaks.max() / np.where(peaks > 0, peaks, peaks.max())) if peaks.any() else peaks
        )
        # A full convolution's weights lose the resolution that its input gains, so go half way.
        factors = 2 ** np.floor(room if depthwise else room / 2).clip(0, MAX_DOUBLINGS)
        shape = [1] * weight.ndim
        shape[0 if depthwise else 1] = -1
        repeats = len(weight) // len(factors) if depthwise else 1
        store(weights[second.input[1]], weight / factors.repeat(repeats).reshape(shape))
        for name in filter(None, first.input[1:]):
            value = numpy_helper.to_array(weights[name])
            store(weights[name], (value.T * factors).T)
    return model


def _pairs(model: onnx.ModelProto) -> Iterator[Pair]:
    """Finds pairs of convolutions where one feeds only the other, and one or both are depthwise."""
    weights = weights_of(model)
    uses = Counter(name for node in model.graph.node for name in node.input)
    uses.update(value.name for value in model.graph.output)
    reader = {node.input[0]: node for node in model.graph.node if node.input}

    def is_conv(node: onnx.NodeProto) -> bool:
        constants = list(filter(None, node.input[1:]))
        return node.op_type == "Conv" and all(n in weights and uses[n] == 1 for n in constants)

    def next_node(node: onnx.NodeProto) -> onnx.NodeProto | None:
        after = reader.get(node.output[0]) if uses[node.output[0]] == 1 else None
        return next_node(after) if after and after.op_type in SCALE_PASSES_THROUGH else after

    for first in filter(is_conv, model.graph.node):
        second = next_node(first)
        if second is not None and is_conv(second):
            one, two = (weights[node.input[1]].dims[1] == 1 for node in (first, second))
            if two or (one and attributes_of(second).get("group", 1) == 1):
                yield first, second
