"""Writes ONNX nodes. A matrix is stored, and multiplied, as the graph's `Storage` says."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from edgefleet_common.errors import InputError

# "int8" also rounds each layer's input to 8 bits, as it runs. The others compute in float.
# With "int8 embedding", the layers' own weights are FP16.
Storage = Literal["int8", "int8 weights", "int8 embedding", "fp16", "fp32"]
Shape = Sequence[int | str]

OPSET, IR_VERSION = 17, 8
MIDDLE = 128  # Unsigned weights: with signed ones, x86 without VNNI would saturate.


class Graph:
    def __init__(self, weights: Mapping[str, NDArray[Any]], storage: Storage) -> None:
        self._weights, self._storage = weights, storage
        self._graph = onnx.GraphProto(name="whisper")
        self._stored: set[str] = set()

    def input(self, name: str, shape: Shape, kind: int = TensorProto.FLOAT) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, value: str, shape: Shape) -> None:
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def save(self, path: Path) -> None:
        opsets = [helper.make_opsetid("", OPSET)]
        onnx.save(helper.make_model(self._graph, opset_imports=opsets, ir_version=IR_VERSION), path)

    def node(self, kind: str, *inputs: str | float | list[int], **attributes: Any) -> str:
        names = [it if isinstance(it, str) else self._constant(it) for it in inputs]
        name = f"{kind}{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def floats(self, name: str) -> str:
        """Stores a small tensor, which no recipe rounds."""
        return self._store(name, self._weight(name))

    def norm(self, x: str, name: str) -> str:
        scale, bias = self.floats(f"{name}.weight"), self.floats(f"{name}.bias")
        return self.node("LayerNormalization", x, scale, bias, epsilon=1e-5)

    def gelu(self, x: str) -> str:
        curve = self.node("Add", self.node("Erf", self.node("Div", x, 2**0.5)), 1.0)
        return self.node("Mul", self.node("Mul", x, curve), 0.5)

    def linear(self, x: str, name: str) -> str:
        matrix, scale = self._matrix(f"{name}.weight")
        if self._storage == "int8" and scale:
            parts = [f"{name}.input.{it}" for it in ("rounded", "scale", "zero")]
            self._graph.node.append(helper.make_node("DynamicQuantizeLinear", [x], parts))
            middle = self._store("middle", np.array(MIDDLE, np.uint8))
            sums = self.node("MatMulInteger", parts[0], matrix, parts[2], middle)
            y = self.node("Mul", self._cast(sums), self.node("Mul", parts[1], scale))
        else:
            y = self.node("MatMul", x, self._real(matrix, scale))
        has_bias = f"{name}.bias" in self._weights
        return self.node("Add", y, self.floats(f"{name}.bias")) if has_bias else y

    def rows(self, indices: str, name: str) -> str:
        """Looks up an embedding, in the same stored matrix that `linear` would use."""
        matrix, scale = self._matrix(f"{name}.weight")
        chosen = self.node("Gather", matrix, indices, axis=1)
        return self.node(
            "Transpose", self._real(chosen, scale and self.node("Gather", scale, indices))
        )

    def _matrix(self, name: str) -> tuple[str, str]:
        """Stores it by inputs and outputs. In 8 bits, each output has a scale."""
        values = self._weight(name).T
        is_spared = self._storage == "int8 embedding" and ".layers." in name
        if is_spared or self._storage in ("fp16", "fp32"):
            return self._store(name, values.astype("f4" if self._storage == "fp32" else "f2")), ""
        scale = np.maximum(np.abs(values).max(axis=0) / (MIDDLE - 1), np.float32(1e-30))
        rounded = (np.rint(values / scale) + MIDDLE).astype(np.uint8)
        return self._store(name, rounded), self._store(f"{name}.scale", scale)

    def _real(self, stored: str, scale: str) -> str:
        values = stored if self._storage == "fp32" else self._cast(stored)
        return self.node("Mul", self.node("Sub", values, float(MIDDLE)), scale) if scale else values

    def _cast(self, x: str) -> str:
        return self.node("Cast", x, to=TensorProto.FLOAT)

    def _weight(self, name: str) -> NDArray[np.float32]:
        if name not in self._weights:
            raise InputError(f"The checkpoint lacks the tensor {name}.")
        return self._weights[name].astype(np.float32, copy=False)

    def _constant(self, value: float | list[int]) -> str:
        return self._store(str(value), np.array(value, "i8" if isinstance(value, list) else "f4"))

    def _store(self, name: str, values: NDArray[Any]) -> str:
        if name not in self._stored:
            self._stored.add(name)
            self._graph.initializer.append(numpy_helper.from_array(values, name))
        return name
