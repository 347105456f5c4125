"""Changes to the float weights that make a graph easier to quantise."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from builder.backends.onnx_runtime.graph import FloatGraph, float_graph, store, weights_of
from builder.graph.portable import attributes_of
from builder.job import Job

# f(s * x) = s * f(x) for any s above zero, channel by channel.
SCALE_PASSES_THROUGH = ("Relu", "LeakyRelu", "MaxPool")
MAX_DOUBLINGS = 6

Pair = tuple[onnx.NodeProto, onnx.NodeProto]


def chosen_graph(job: Job, equalise: bool) -> FloatGraph:
    plain = float_graph(job)
    return job.shared("equalised", lambda: FloatGraph(job, _equalise(plain))) if equalise else plain


def can_equalise(job: Job) -> bool:
    return job.shared("can equalise", lambda: any(_pairs(float_graph(job).load())))


def correct_biases(model: onnx.ModelProto, graph: FloatGraph, layers: Collection[str]) -> None:
    """Rounded weights shift each channel's mean. This takes the shift back out of the bias."""
    weights = weights_of(model)
    for node in model.graph.node:
        attributes = attributes_of(node)
        plain_gemm = (
            attributes.get("transB")
            and not attributes.get("transA")
            and (attributes.get("alpha", 1) == attributes.get("beta", 1) == 1)
        )
        if node.name not in layers or not (node.op_type == "Conv" or plain_gemm):
            continue
        if len(node.input) < 3 or node.input[2] not in weights:
            continue
        weight, bias = (numpy_helper.to_array(weights[name]) for name in node.input[1:])
        groups = attributes.get("group", 1)
        lost = (weight - _rounded(weight)).reshape(groups, -1, weight.shape[1], weight[0, 0].size)
        means = graph.statistics[node.input[0]].channel_means.reshape(groups, -1)
        store(weights[node.input[2]], bias + np.einsum("goik,gi->go", lost, means).ravel())


def _rounded(weight: NDArray[Any]) -> NDArray[Any]:
    peaks = np.abs(weight).max(tuple(range(1, weight.ndim)), keepdims=True)
    scale = np.where(peaks > 0, peaks / 127, 1)
    rounded: NDArray[Any] = np.rint(weight / scale) * scale
    return rounded


def _equalise(graph: FloatGraph) -> onnx.ModelProto:
    """Around a depthwise convolution, channels differ widely in range yet share one scale.

    The first layer of each pair grows its small channels, and the second shrinks them again.
    The factors are powers of two, so the float model gives exactly the same answers.
    """
    model = graph.load()
    weights = weights_of(model)
    for first, second in _pairs(model):
        if second.input[0] not in graph.statistics:
            continue
        peaks = graph.statistics[second.input[0]].channel_peaks
        weight = numpy_helper.to_array(weights[second.input[1]])
        depthwise = weight.shape[1] == 1
        room = (
            np.log2(peaks.max() / np.where(peaks > 0, peaks, peaks.max())) if peaks.any() else peaks
        )
        # A full convolution pays with coarser weights for what its input gains, so go half way.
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
    """Convolutions of which one feeds the other alone, and at least one is depthwise."""
    weights = weights_of(model)
    uses = Counter(name for node in model.graph.node for name in node.input)
    uses.update(value.name for value in model.graph.output)
    reader = {node.input[0]: node for node in model.graph.node if node.input}

    def is_conv(node: onnx.NodeProto) -> bool:
        constants = list(filter(None, node.input[1:]))
        return node.op_type == "Conv" and all(n in weights and uses[n] == 1 for n in constants)

    def follower(node: onnx.NodeProto) -> onnx.NodeProto | None:
        after = reader.get(node.output[0]) if uses[node.output[0]] == 1 else None
        return follower(after) if after and after.op_type in SCALE_PASSES_THROUGH else after

    for first in filter(is_conv, model.graph.node):
        second = follower(first)
        if second is not None and is_conv(second):
            one, two = (weights[node.input[1]].dims[1] == 1 for node in (first, second))
            if two or (one and attributes_of(second).get("group", 1) == 1):
                yield first, second
