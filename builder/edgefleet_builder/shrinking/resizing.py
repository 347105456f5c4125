"""Rewrites an ONNX graph for a smaller picture, with the sizes that its exporter baked in.

The rules are guesses from shapes. That is safe, as every result is scored against the source.
"""

import math
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from edgefleet_builder.errors import RefusedError, refuse_on_error
from edgefleet_builder.formats.onnx_file import real_inputs, shape_of, value_infos
from edgefleet_builder.graph.portable import attributes_of
from edgefleet_builder.graph.rewrites import ELEMENTWISE

Shape = tuple[int, ...]

LARGEST_STRIDE = 64


def shapes_of(model: onnx.ModelProto) -> dict[str, Shape]:
    """The outputs' are inferred too, as exporters leave those open or out."""
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    del bare.graph.output[:]
    return {name: shape_of(value) for name, value in value_infos(bare).items()}


def largest_stride(model: onnx.ModelProto, size: tuple[int, int]) -> int:
    """How many pixels one cell of the coarsest feature map spans."""
    shapes = shapes_of(model)
    maps = [shapes.get(it.output[0], ()) for it in model.graph.node if it.op_type == "Conv"]
    ratios = [size[0] / it[2] for it in maps if len(it) == 4 and it[2] > 1]
    return min(1 << round(math.log2(max([1, *ratios]))), LARGEST_STRIDE)


def resized(source: onnx.ModelProto, shape: Shape) -> onnx.ModelProto:
    """Returns a copy that takes an input of this shape. All of the source's sizes must be fixed."""
    model = onnx.ModelProto()
    model.CopyFrom(source)
    rewriter, (given,) = _Rewriter(model), real_inputs(model)
    for dimension, size in zip(given.type.tensor_type.shape.dim, shape, strict=True):
        dimension.dim_value = size
    rewriter.types[given.name] = given.type
    for node in model.graph.node:
        with refuse_on_error(f"Its {node.op_type} {node.name!r} is tied to the picture's size"):
            rewriter.follow(node)
    for output in model.graph.output:
        output.type.CopyFrom(rewriter.types[output.name])
    del model.graph.value_info[:]
    drop_unused(model)
    return model


def drop_unused(model: onnx.ModelProto) -> None:
    """Removes the nodes and weights on which no output depends."""
    graph, needed = model.graph, {it.name for it in model.graph.output}
    for at in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[at].output):
            needed.update(graph.node[at].input)
        else:
            del graph.node[at]
    for at in reversed(range(len(graph.initializer))):
        if graph.initializer[at].name not in needed:
            del graph.initializer[at]


class _Rewriter:
    """Follows the new shapes through the graph, and corrects each constant that they contradict."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._old = model, shapes_of(model)
        self._opset = next(it.version for it in model.opset_import if it.domain in ("", "ai.onnx"))
        self._constants = {it.name: it for it in model.graph.initializer}
        self.types = {name: _type_of(it) for name, it in self._constants.items()}
        self._maps: dict[Shape, Shape] = {}  # The new height and width of each feature map.
        # For an axis along which cells are laid out: which of the old cells remain, by their count.
        self._cells: dict[int, NDArray[Any]] = {}

    def follow(self, node: onnx.NodeProto) -> None:
        is_changed = any(
            self._old.get(it, self._new(it)) != self._new(it) for it in node.input if it
        )
        if is_changed and node.op_type == "Reshape" and node.input[1] in self._constants:
            self._reshape(node)
        elif node.op_type == "Resize" and len(node.input) == 4:
            self._resize(node)
        elif is_changed and node.op_type == "AveragePool":
            self._pool(node)
        elif is_changed and node.op_type in ELEMENTWISE:
            self._crop_grids(node)
        self._infer(node)
        self._learn(node)

    def _new(self, name: str) -> Shape:
        return shape_of(onnx.ValueInfoProto(type=self.types[name]))

    def _infer(self, node: onnx.NodeProto) -> None:
        given = [it for it in node.input if it]
        small = {it: self._constants[it] for it in given if it in self._constants}
        self.types |= onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, self._opset, node.domain),
            node,
            {it: self.types[it] for it in given},
            {name: it for name, it in small.items() if math.prod(it.dims) <= 64},
        )

    def _learn(self, node: onnx.NodeProto) -> None:
        old, new = self._old.get(node.output[0], ()), self._new(node.output[0])
        if node.op_type == "Conv" and len(old) == 4 and old[2:] != new[2:]:
            self._maps[old[2:]] = new[2:]
            cells = np.arange(old[2] * old[3]).reshape(old[2:])
            self._cells[cells.size] = cells[: new[2], : new[3]].ravel()
        elif node.op_type == "Concat" and old != new:
            axis = attributes_of(node)["axis"]
            counts = [self._old[it][axis] for it in node.input]
            if old[axis] != new[axis] and all(it in self._cells for it in counts):
                starts = np.cumsum([0, *counts])
                kept = [self._cells[it] + start for it, start in zip(counts, starts, strict=False)]
                self._cells[old[axis]] = np.concatenate(kept)

    def _reshape(self, node: onnx.NodeProto) -> None:
        old, count = self._old[node.output[0]], math.prod(self._new(node.input[0]))
        places = list(reversed(range(len(old))))
        guesses = [
            (*old[:at], *self._maps[old[at : at + 2]], *old[at + 2 :])
            for at in places
            if old[at : at + 2] in self._maps
        ]
        guesses += [
            (*old[:at], len(self._cells[old[at]]), *old[at + 1 :])
            for at in places
            if old[at] in self._cells
        ]
        if fitting := [it for it in guesses if math.prod(it) == count]:
            self._set(node, 1, np.array(fitting[0], np.int64))
        elif -1 not in numpy_helper.to_array(self._constants[node.input[1]]):
            raise RefusedError(f"Its Reshape {node.name!r} is tied to the picture's size.")

    def _resize(self, node: onnx.NodeProto) -> None:
        """Turns a fixed size into a factor, where it is a whole multiple of the input's."""
        before, after = (np.array(self._old[it]) for it in (node.input[0], node.output[0]))
        if not (after % before).any() and before[2:].min() > 1:
            node.input.pop()
            self._set(node, 2, (after // before).astype(np.float32))
        elif (sides := tuple(after[2:])) in self._maps:
            self._set(node, 3, np.array([*after[:2], *self._maps[sides]], np.int64))

    def _pool(self, node: onnx.NodeProto) -> None:
        if tuple(attributes_of(node)["kernel_shape"]) == self._old[node.input[0]][2:]:
            node.op_type = "GlobalAveragePool"
            del node.attribute[:]

    def _crop_grids(self, node: onnx.NodeProto) -> None:
        """Crops a constant with a value for each cell, such as a detector's anchors."""
        old = self._old[node.output[0]]
        new = max((self._new(it) for it in node.input if it not in self._constants), key=math.prod)
        for place, name in enumerate(node.input):
            if name not in self._constants:
                continue
            value = whole = numpy_helper.to_array(self._constants[name])
            changed = [at for at in range(-min(whole.ndim, len(new)), 0) if old[at] != new[at]]
            for axis in (it for it in changed if whole.shape[it] == old[it]):
                cells = self._cells.get(old[axis], ())
                is_flat = len(changed) == 1 and len(cells) == new[axis]
                value = value.take(cells if is_flat else range(new[axis]), axis)
            if value is not whole:
                self._set(node, place, value)

    def _set(self, node: onnx.NodeProto, place: int, value: NDArray[Any]) -> None:
        """Gives the node a constant of its own, as others may share the old one."""
        node.input[place] = name = f"{node.output[0]}.resized{place}"
        self._constants[name] = tensor = numpy_helper.from_array(value, name)
        self._model.graph.initializer.append(tensor)
        self.types[name] = _type_of(tensor)


def _type_of(tensor: onnx.TensorProto) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(tensor.data_type, list(tensor.dims))
