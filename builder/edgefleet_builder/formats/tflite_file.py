"""Reads and writes TFLite files."""

import contextlib
import copy
import json
import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from flatbuffers import flexbuffers
from numpy.typing import NDArray

from edgefleet_builder.formats import Contents
from edgefleet_common.errors import InputError
from edgefleet_ota.manifest import TensorSpan

DTYPES = {
    getattr(schema.TensorType, name.upper()): name
    for name in ("float32", "float16", "int8", "uint8", "int16", "int32", "int64")
}
OPERATOR_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items()}
POST_PROCESSING = "custom.TFLite_Detection_PostProcess"
POST_PROCESSED = ("boxes", "classes", "scores", "count")
WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")


def read_model(path: Path) -> Any:
    """Reads a file into the schema's objects, which can be changed and written again."""
    data = path.read_bytes()
    try:
        if not schema.Model.ModelBufferHasIdentifier(data, 0):
            raise ValueError("no identifier")
        return decode_model(data)
    except Exception as error:  # FlatBuffers checks nothing, so damage raises anything.
        raise InputError(f"{path} is damaged, or not TFLite. Export the model again.") from error


def write_model(model: Any, path: Path) -> None:
    path.write_bytes(encode_model(model))


def decode_model(data: bytes) -> Any:
    model = flatbuffer_utils.read_model_from_bytearray(bytearray(data))
    for buffer in model.buffers:
        if buffer.data is not None:  # Anything but an array is written again byte by byte.
            buffer.data = np.frombuffer(buffer.data, np.uint8)
    return model


def encode_model(model: Any) -> bytes:
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def values_of(model: Any, tensor: Any) -> NDArray[Any]:
    data = bytes(model.buffers[tensor.buffer].data)
    return np.frombuffer(data, DTYPES[tensor.type]).reshape(shape_of(tensor))


def store(model: Any, tensor: Any, values: NDArray[Any]) -> None:
    """Sets a tensor's values, as FP32. They get a new buffer, as equal tensors may share one."""
    buffer = schema.BufferT()
    buffer.data = np.frombuffer(values.astype(np.float32).tobytes(), np.uint8)
    tensor.buffer = len(model.buffers)
    model.buffers.append(buffer)


def add_constant(model: Any, like: Any, values: NDArray[Any]) -> int:
    tensors = model.subgraphs[0].tensors
    tensors.append(tensor := copy.copy(like))
    tensor.name += b"_%d" % len(tensors)
    store(model, tensor, values)
    return len(tensors) - 1


def operator_name(model: Any, operator: Any) -> str:
    code = model.operatorCodes[operator.opcodeIndex]
    name = OPERATOR_NAMES.get(max(code.builtinCode, code.deprecatedBuiltinCode), "UNKNOWN")
    return f"custom.{code.customCode.decode()}" if name == "CUSTOM" else f"tflite.{name}"


def name_of(tensor: Any) -> str:
    return str((tensor.name or b"").decode(errors="replace"))


def shape_of(tensor: Any) -> tuple[int, ...]:
    return () if tensor.shape is None else tuple(map(int, tensor.shape))


def is_constant(model: Any, tensor: Any) -> bool:
    data = model.buffers[tensor.buffer].data
    return data is not None and len(data) > 0


def describe(path: Path) -> Contents:
    model = read_model(path)
    operators: dict[str, str] = {}
    working_bytes, computes_in = 0, set()
    for graph in model.subgraphs:
        for operator in graph.operators:
            used = [graph.tensors[i] for i in (*operator.outputs, *operator.inputs) if i >= 0]
            kind = operator_name(model, operator)
            operators.setdefault(kind, name_of(used[0]))
            activations = [tensor for tensor in used if not is_constant(model, tensor)]
            working_bytes = max(working_bytes, sum(map(_size, activations)))
            if kind.removeprefix("tflite.") in WEIGHTED:
                computes_in |= {DTYPES.get(tensor.type, "") for tensor in used[:3]}
    integer, real = computes_in & {"int8", "uint8"}, "float32" in computes_in
    precision = ("mixed" if real else "int8") if integer else "fp32"
    return Contents(
        operators,
        precision=precision,
        working_bytes=working_bytes,
        metadata=_metadata(path),
        stated_classes=_stated_classes(model),
        output_aliases=_output_aliases(model),
    )


def _stated_classes(model: Any) -> int | None:
    for operator in model.subgraphs[0].operators:
        if operator_name(model, operator) == POST_PROCESSING:
            with contextlib.suppress(Exception):  # The runtime names damaged options.
                return int(flexbuffers.Loads(bytes(operator.customOptions))["num_classes"])
    return None


def tensor_spans(path: Path) -> list[TensorSpan]:
    data = np.fromfile(path, np.uint8)
    model = schema.Model.GetRootAs(data.data, 0)
    spans = []
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for tensor in map(graph.Tensors, range(graph.TensorsLength())):
            buffer = model.Buffers(tensor.Buffer())
            offset, length = buffer.Offset(), buffer.Size()  # Set where it follows the FlatBuffer.
            if buffer.DataLength():
                view = buffer.DataAsNumpy()
                offset, length = view.ctypes.data - data.ctypes.data, view.size
            shape = tuple(map(tensor.Shape, range(tensor.ShapeLength())))
            dtype = DTYPES.get(tensor.Type())
            if dtype and length == math.prod(shape) * np.dtype(dtype).itemsize:
                name = (tensor.Name() or b"").decode(errors="replace")
                spans.append(TensorSpan(name, offset, length, dtype, shape))
    return spans


def _output_aliases(model: Any) -> dict[str, str]:
    """Finds a meaningful name for each output, from the signature or from its operator.

    The converter gives the outputs only numbers.
    """
    graph = model.subgraphs[0]
    aliases: dict[int, str] = {}
    for signature in (it for it in model.signatureDefs or () if it.subgraphIndex == 0):
        aliases |= {entry.tensorIndex: name_of(entry) for entry in signature.outputs or ()}
    for operator in graph.operators:
        if operator_name(model, operator) == POST_PROCESSING:
            aliases |= dict(zip(operator.outputs, POST_PROCESSED, strict=False))
    return {name_of(graph.tensors[i]): aliases[i] for i in graph.outputs if i in aliases}


def _metadata(path: Path) -> dict[str, str]:
    """Reads the ZIP archive that Ultralytics appends. It has the same keys as its ONNX metadata."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open("metadata.json") as file:
            return {key: str(value) for key, value in json.loads(file.read(2**22)).items()}
    except (zipfile.BadZipFile, KeyError, ValueError, AttributeError):
        return {}


def _size(tensor: Any) -> int:
    return math.prod(shape_of(tensor)) * np.dtype(DTYPES.get(tensor.type, "int8")).itemsize
