"""Dynamic INT8 quantisation, for a transformer on a CPU.

Weights get a scale for each channel, and activations take their range from each input.

A transformer's activations hold outliers that come and go with the input, so no calibrated range
suits them all. The nodes are those that ONNX Runtime's `quantize_dynamic` writes and its kernels
fuse. That function is not used, because it gives a whole table of embeddings one scale.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper
from onnx.helper import make_node

from edgefleet_builder.backends.onnx_runtime.graph import FloatGraph, weights_of
from edgefleet_builder.formats.onnx_file import all_nodes
from edgefleet_builder.graph.layers import Layer
from edgefleet_builder.graph.portable import attributes_of
from edgefleet_builder.graph.weights import LEVELS

METHOD = "dynamic"
PRODUCTS = ("Gemm", "MatMul")
LEAST_TABLE_ROWS = 64


def is_transformer(graph: FloatGraph, share: float = 0.5) -> bool:
    """Whether the model multiplies activations together, with that share of weights in matrices."""
    attends = any(
        op.kind in ("Attention", "Einsum", "MatMul") and len(op.inputs) > 1 for op in graph.ops
    )
    in_matrices = sum(op.weights for op in graph.ops if op.kind in PRODUCTS)
    return attends and in_matrices > share * sum(op.weights for op in graph.ops)


def quantise(model: onnx.ModelProto, layers: Sequence[Layer]) -> None:
    weights, names = weights_of(model), {layer.name for layer in layers}
    nodes: list[onnx.NodeProto] = []
    measured: set[str] = set()
    for node in model.graph.node:
        if node.name not in names or not _is_simple_product(node, weights):
            nodes.append(node)
            continue
        if (x := node.input[0]) not in measured:
            measured.add(x)
            nodes.append(make_node("DynamicQuantizeLinear", [x], [f"{x}~q", f"{x}~s", f"{x}~z"]))
        nodes += _integer_product(model.graph, node, numpy_helper.to_array(weights[node.input[1]]))
    _set_nodes(model.graph, nodes)


def quantise_tables(model: onnx.ModelProto) -> None:
    """Quantises tables of embeddings, with a scale for each row.

    At run time, only the rows that are looked up become floats.
    """
    weights = weights_of(model)
    nodes: list[onnx.NodeProto] = []
    stored: set[str] = set()
    for node in model.graph.node:
        table = weights.get(node.input[0]) if node.op_type == "Gather" else None
        if table is None or not _is_table(table) or attributes_of(node).get("axis", 0):
            nodes.append(node)
            continue
        (name, rows), y = node.input, node.output[0]
        if name not in stored:
            stored.add(name)
            levels, scales = _round(numpy_helper.to_array(table), axis=1)
            _add_initializers(model.graph, {f"{name}~i": levels, f"{name}~s": scales})
        nodes += [
            make_node("Gather", [f"{name}~i", rows], [f"{y}~i"], node.name),
            make_node("Gather", [f"{name}~s", rows], [f"{y}~r"]),
            make_node("Cast", [f"{y}~i"], [f"{y}~f"], to=TensorProto.FLOAT),
            make_node("Mul", [f"{y}~f", f"{y}~r"], [y]),
        ]
    if stored:
        _set_nodes(model.graph, nodes)


def _is_table(tensor: TensorProto) -> bool:
    is_matrix = tensor.data_type == TensorProto.FLOAT and len(tensor.dims) == 2
    return is_matrix and tensor.dims[0] >= LEAST_TABLE_ROWS and tensor.dims[1] > 4


def _is_simple_product(node: onnx.NodeProto, weights: dict[str, TensorProto]) -> bool:
    given = {"alpha": 1, "beta": 1, "transA": 0} | attributes_of(node)
    unscaled = given["alpha"] == given["beta"] == 1 and not given["transA"]
    return unscaled and len(weights[node.input[1]].dims) == 2


def _integer_product(
    graph: onnx.GraphProto, node: onnx.NodeProto, weight: NDArray[Any]
) -> Iterator[onnx.NodeProto]:
    x, w, y, bias = node.input[0], f"{node.name}.weight", node.output[0], "".join(node.input[2:])
    levels, scales = _round(weight.T if attributes_of(node).get("transB") else weight, axis=0)
    _add_initializers(
        graph, {f"{w}~i": levels, f"{w}~s": scales[0], f"{w}~z": np.zeros_like(levels[0])}
    )
    operands = [f"{x}~q", f"{w}~i", f"{x}~z", f"{w}~z"]
    yield make_node("MatMulInteger", operands, [f"{y}~i"], node.name)
    yield make_node("Cast", [f"{y}~i"], [f"{y}~f"], to=TensorProto.FLOAT)
    yield make_node("Mul", [f"{x}~s", f"{w}~s"], [f"{y}~r"])
    yield make_node("Mul", [f"{y}~f", f"{y}~r"], [f"{y}~p" if bias else y])
    if bias:
        yield make_node("Add", [f"{y}~p", bias], [y])


def _round(weight: NDArray[Any], axis: int) -> tuple[NDArray[Any], NDArray[Any]]:
    peaks = np.abs(weight).max(axis, keepdims=True)
    scales = np.where(peaks > 0, peaks / LEVELS, 1).astype(np.float32)
    return np.rint(weight / scales).astype(np.int8), scales


def _add_initializers(graph: onnx.GraphProto, values: dict[str, NDArray[Any]]) -> None:
    graph.initializer.extend(numpy_helper.from_array(it, name) for name, it in values.items())


def _set_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """Replaces the graph's nodes, and removes the weights that no node reads any more."""
    del graph.node[:]
    graph.node.extend(nodes)
    used = {name for node in all_nodes(graph) for name in node.input}
    used |= {value.name for value in graph.output}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]
