"""Quantises a TFLite model to INT8 with ai-edge-quantizer, using the builder's ranges."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_quantizer import qtyping, quantizer

from edgefleet_builder.backends.lite_rt.graph import LiteGraph
from edgefleet_builder.errors import refuse_on_error
from edgefleet_builder.formats import tflite_file as lite
from edgefleet_builder.graph.layers import Layer, Op
from edgefleet_builder.graph.ranges import Range
from edgefleet_builder.graph.weights import avoid_bias_overflow, rounding_error

# Between layers, the operators for which tflite-runtime 2.14 has an integer kernel too.
INTEGER_OPERATORS = frozenset(
    {"ADD", "SUB", "Mul", "Concat", "MEAN", "AVERAGE_POOL_2D", "MAX_POOL_2D", "RELU", "Sigmoid"}
    | {"Tanh", "HardSwish", "Pad", "PADV2", "MIRROR_PAD", "Reshape", "Slice", "SPLIT", "Transpose"}
    | {"RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SPACE_TO_DEPTH"}
)
OUTPUT_AXES = {"tflite.CONV_2D": 0, "tflite.DEPTHWISE_CONV_2D": 3, "tflite.FULLY_CONNECTED": 0}


def quantise(
    graph: LiteGraph,
    layers: Sequence[Layer],
    ranges: Mapping[str, Range],
    path: Path,
    *,
    correct_bias: bool,
) -> None:
    """Quantises the given layers, and writes the model to `path`."""
    ops = [
        op for x in layers for op in (x.core, *(o for o in x.others if o.kind in INTEGER_OPERATORS))
    ]
    ops = [op for op in ops if all(name in ranges for name in (*op.inputs, *op.outputs))]
    model, ranges = graph.load(), dict(ranges)
    for op in ops:
        if op.kind == "PADV2":  # Before a MaxPool it pads with the least float there is.
            ranges[op.outputs[0]] = ranges[op.inputs[0]]
    _prepare_weights(model, graph, {op.outputs[0] for op in ops}, ranges, correct_bias)
    with refuse_on_error("ai-edge-quantizer cannot quantise the model"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About its use of the interpreter, and that padding.
        tool = quantizer.Quantizer(lite.encode_model(model))
        for pattern, operation in _scopes(model, graph, ops):
            tool.add_static_config(pattern, qtyping.TFLOperationName(operation), 8, 8)
        limits = {
            name: {"min": np.array([low], np.float32), "max": np.array([high], np.float32)}
            for name, (low, high) in ranges.items()
        }
        with contextlib.redirect_stderr(io.StringIO()):  # It has no switch for one of its bars.
            result = tool.quantize(limits, enable_progress_bar=False, enable_progress_report=False)
    lite.write_model(_without_unused_buffers(lite.decode_model(result.quantized_model)), path)


def _scopes(model: Any, graph: LiteGraph, ops: Sequence[Op]) -> Iterator[tuple[str, str]]:
    """Yields the patterns that select `ops`. The quantiser knows an operator by its outputs."""
    scopes = "|".join(re.escape("".join(f"{name};" for name in op.outputs)) for op in ops)
    main = model.subgraphs[0]
    inputs, outputs = (
        {lite.name_of(main.tensors[i]) for i in at} for at in (main.inputs, main.outputs)
    )
    yield f"^({scopes})$", "*"
    if {op for op in graph.ops if inputs.intersection(op.inputs)} <= set(ops):
        yield ".*", "INPUT"
    if outputs <= {name for op in ops for name in op.outputs}:
        yield ".*", "OUTPUT"


def _prepare_weights(
    model: Any, graph: LiteGraph, chosen: set[str], ranges: Mapping[str, Range], correct_bias: bool
) -> None:
    main = model.subgraphs[0]
    for operator in main.operators:
        axis = OUTPUT_AXES.get(lite.operator_name(model, operator))
        given = [main.tensors[index] for index in operator.inputs if index >= 0]
        if (
            axis is None
            or len(given) != 3
            or not all(lite.is_constant(model, t) for t in given[1:])
        ):
            continue
        if lite.name_of(main.tensors[operator.outputs[0]]) not in chosen:
            continue
        data = lite.name_of(given[0])
        weight = np.moveaxis(lite.values_of(model, given[1]), axis, 0)
        bias = lite.values_of(model, given[2])
        means = graph.statistics[data].channel_means
        if correct_bias and (axis or means.size % weight.shape[-1] == 0):
            width = 1 if axis else weight.shape[-1]  # The input channels that one filter sees.
            lost = rounding_error(weight).reshape(
                means.size // width, -1, weight[0].size // width, width
            )
            bias = bias + np.einsum("goki,gi->go", lost, means.reshape(-1, width)).ravel()
        # Layers may share a bias, and each needs its own scale for it.
        operator.inputs = [*operator.inputs[:2], lite.add_constant(model, given[2], bias)]
        lite.store(
            model, given[1], np.moveaxis(avoid_bias_overflow(weight, bias, ranges[data]), 0, axis)
        )


def _without_unused_buffers(model: Any) -> Any:
    """Removes the data that no operator reads."""
    used = {entry.buffer for entry in model.metadata or ()}
    for graph in model.subgraphs:
        read = {*graph.outputs, *(i for operator in graph.operators for i in operator.inputs)}
        for index, tensor in enumerate(graph.tensors):
            if index not in read and lite.is_constant(model, tensor):
                tensor.buffer, tensor.shape = 0, [0]
            used.add(tensor.buffer)
    for index, buffer in enumerate(model.buffers):
        if index not in used:
            buffer.data = None
    return model
