"""Reads ONNX files."""

import math
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper

from edgefleet_builder.formats import Contents
from edgefleet_common.errors import InputError
from edgefleet_ota.manifest import TensorSpan

STANDARD_DOMAINS = ("", "ai.onnx")
INTEGER_OPERATORS = ("DequantizeLinear", "QLinear", "MatMulInteger", "ConvInteger")


def describe(path: Path) -> Contents:
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError(f"{path} is damaged, or not ONNX. Export the model again.") from error
    if not model.graph.node:
        raise InputError(f"{path} holds no ONNX graph. Export the model again.")
    operators: dict[str, str] = {}
    functions = {(function.domain, function.name) for function in model.functions}
    for node in all_nodes(model.graph):
        if (node.domain, node.op_type) not in functions:
            domain = "onnx" if node.domain in STANDARD_DOMAINS else node.domain
            operators.setdefault(f"{domain}.{node.op_type}", node.name or "".join(node.output[:1]))
    return Contents(
        operators,
        precision=_precision(model, operators),
        opset=opset_of(model),
        ir_version=model.ir_version,
        open_inputs=tuple(v.name for v in real_inputs(model) if -1 in shape_of(v)),
        working_bytes=_working_bytes(model),
        other_files=_external_files(model, path),
        metadata={entry.key: entry.value for entry in model.metadata_props},
    )


def tensor_spans(path: Path) -> list[TensorSpan]:
    data = path.read_bytes()
    spans, position = [], 0
    for tensor in onnx.load_from_string(data).graph.initializer:
        # Tensors are stored in order. The whole record is sought, because its name makes it unique.
        record = tensor.SerializeToString()
        start = data.find(record, position)
        if start >= 0 and (raw := tensor.raw_data):
            position = start + len(record)
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type).name
            offset = start + record.rfind(raw)
            spans.append(TensorSpan(tensor.name, offset, len(raw), dtype, tuple(tensor.dims)))
    return spans


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yields every node, including those inside If, Loop and Scan."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def opset_of(model: onnx.ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), default=0)


def real_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Returns the model's inputs without the weights, which old exporters list as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def shape_of(value: onnx.ValueInfoProto) -> tuple[int, ...]:
    dimensions = value.type.tensor_type.shape.dim
    return tuple(d.dim_value if d.dim_value > 0 else -1 for d in dimensions)


def value_infos(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    """Returns the type and shape of each activation, as far as they can be inferred."""
    light = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    light.functions.extend(model.functions)
    graph = model.graph
    light.graph.node.extend(graph.node)
    light.graph.input.extend(real_inputs(model))
    light.graph.output.extend(graph.output)
    for tensor in graph.initializer:  # Inference copies its model, and needs only small values.
        if math.prod(tensor.dims) <= 64 and not tensor.external_data:
            light.graph.initializer.append(tensor)
        else:
            weight = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            light.graph.input.append(weight)
    try:
        inferred = onnx.shape_inference.infer_shapes(light, data_prop=True).graph.value_info
    except onnx.shape_inference.InferenceError:  # The runtime will say what is wrong.
        inferred = graph.value_info
    return {value.name: value for value in (*real_inputs(model), *graph.output, *inferred)}


def _working_bytes(model: onnx.ModelProto) -> int:
    sizes = {
        name: abs(math.prod(shape_of(value))) * helper.tensor_dtype_to_np_dtype(element).itemsize
        for name, value in value_infos(model).items()
        if (element := value.type.tensor_type.elem_type)
    }
    return max(sum(sizes.get(n, 0) for n in {*op.input, *op.output}) for op in model.graph.node)


def _precision(model: onnx.ModelProto, operators: dict[str, str]) -> str:
    if any(word in operator for operator in operators for word in INTEGER_OPERATORS):
        return "int8"
    halved = any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.graph.initializer)
    return "fp16" if halved else "fp32"


def _external_files(model: onnx.ModelProto, path: Path) -> tuple[Path, ...]:
    constants = [a.t for node in all_nodes(model.graph) for a in node.attribute if a.HasField("t")]
    names = {
        entry.value
        for tensor in (*model.graph.initializer, *constants)
        for entry in tensor.external_data
        if entry.key == "location"
    }
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InputError(f"{path} keeps weights outside its folder, in {name}. Move them in.")
        if not (path.parent / name).is_file():
            raise InputError(f"{path} keeps its weights in {name}. Put that file beside it.")
    return tuple(path.parent / name for name in sorted(names))
