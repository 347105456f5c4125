"""The bodies of the Open Inference Protocol, with Triton's binary extension. No I/O."""

import math
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edgefleet_agent.serving.wire import Answer, Infer
from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_targets.pipeline import Pipeline, PipelineSpec
from edgefleet_targets.tasks import GIVEN
from edgefleet_targets.tensors import TensorInfo, Tensors

MAX_BATCH = 64
MAX_JSON_BYTES = 16 * 2**20  # Parsed, each number takes many times its text.
_DTYPES = {
    "BOOL": "bool",
    **{
        f"{kind.upper()}{bits}": f"{kind}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
_DATATYPES = {dtype: datatype for datatype, dtype in _DTYPES.items()}

_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Parameters(msgspec.Struct, frozen=True):
    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int = 0


class _Input(msgspec.Struct):
    name: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=16)]
    datatype: str
    data: list[Any] | None = None
    parameters: _Parameters = _Parameters()


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters = _Parameters()


class Request(msgspec.Struct):
    inputs: list[_Input]
    id: str | None = None
    outputs: list[_Output] = []
    parameters: _Parameters = _Parameters()


def signature(spec: PipelineSpec) -> bytes:
    def described(tensors: tuple[TensorInfo, ...]) -> list[dict[str, object]]:
        return [
            {"name": it.name, "datatype": _datatype(it.dtype), "shape": it.shape} for it in tensors
        ]

    return msgspec.json.encode(
        {"inputs": described(spec.inputs), "outputs": described(spec.outputs)}
    )


def read_request(
    body: memoryview, header_length: int | None, spec: PipelineSpec
) -> tuple[Request, Tensors]:
    """Parses a request. Without a header length it is all JSON, and with 0 all raw bytes."""
    split = len(body) if header_length is None else header_length
    if not 0 <= split <= len(body):
        raise InputError("Inference-Header-Content-Length is longer than the body.")
    request = _parse(body[:split]) if split else _raw_request(len(body), spec)
    known, inputs, rest = {info.name: info for info in spec.inputs}, {}, body[split:]
    if sorted(tensor.name for tensor in request.inputs) != sorted(known):
        raise InputError(f"The model's inputs are {', '.join(map(str, spec.inputs))}.")
    for tensor in request.inputs:
        size = tensor.parameters.binary_data_size or 0
        inputs[tensor.name], rest = _array(tensor, known[tensor.name], rest[:size]), rest[size:]
    if rest:
        raise InputError(f"The body has {len(rest)} bytes that belong to no input.")
    _check_outputs(request, spec)
    if batch_size(inputs, spec) > MAX_BATCH:
        raise TooLargeError(f"A batch has at most {MAX_BATCH} samples.")
    return request, inputs


def batch_size(inputs: Tensors, spec: PipelineSpec) -> int:
    if spec.batch != 1:
        return 1  # Its size is the model's own, and an open first axis is then no batch.
    return max((len(inputs[it.name]) for it in spec.inputs if it.shape[:1] == (-1,)), default=1)


def write_reply(
    request: Request, outputs: Tensors, model: str, version: str
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary tensors follow that."""
    described: list[dict[str, object]] = []
    blobs = []
    for wanted in request.outputs or map(_Output, outputs):
        value, binary = outputs[wanted.name], wanted.parameters.binary_data
        entry = {"name": wanted.name, "datatype": _datatype(value.dtype.name), "shape": value.shape}
        if request.parameters.binary_data_output if binary is None else binary:
            blobs.append(value.tobytes())
            described.append(entry | {"parameters": {"binary_data_size": value.nbytes}})
        else:
            described.append(entry | {"data": value.ravel().tolist()})
    echo = {} if request.id is None else {"id": request.id}
    header = msgspec.json.encode(
        {"model_name": model, "model_version": version, **echo, "outputs": described}
    )
    return b"".join([header, *blobs]), len(header) if blobs else None


def with_first_sample(
    answer: Answer, pipeline: Pipeline, request: Infer, inputs: Tensors, outputs: Tensors
) -> Answer:
    """Adds the signals that /v1 would give. A batch counts by its first sample."""
    spec, task = pipeline.spec, pipeline.task
    geometry, looks = pipeline.input.inspect(inputs)
    answer = replace(answer, looks=looks)
    if not (task.has_classes or task.labels or request.with_predictions):
        return answer
    real = pipeline.first_sample({it.name: it.to_real(outputs[it.name]) for it in spec.outputs})
    if task.reads_input:
        given = spec.inputs[0].to_real(inputs[spec.inputs[0].name])
        real[GIVEN] = given[:1] if spec.batch > 1 else given
    if (samples := batch_size(inputs, spec)) > 1:  # scikit-learn's outputs may have more rows.
        real = {name: value[: max(1, len(value) // samples)] for name, value in real.items()}
    predictions = task.decode(real, geometry)
    encoded = msgspec.json.encode(predictions) if request.with_predictions else None
    return replace(answer, signals=task.signals(predictions), predictions=encoded)


def _datatype(dtype: str) -> str:
    return _DATATYPES.get(dtype, "BYTES")


def _parse(text: memoryview) -> Request:
    if len(text) > MAX_JSON_BYTES:
        raise TooLargeError(f"The JSON is past {MAX_JSON_BYTES >> 20} MiB. Send binary tensors.")
    try:
        return msgspec.json.decode(text, type=Request)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The request is malformed: {error}.") from error


def _raw_request(size: int, spec: PipelineSpec) -> Request:
    """Describes a body of raw bytes. Its size decides the first open dimension."""
    info = spec.inputs[0]
    shape = list(info.least_shape)
    if -1 in info.shape:
        shape[info.shape.index(-1)] = size // (math.prod(shape) * np.dtype(info.dtype).itemsize)
    tensor = _Input(info.name, tuple(shape), _datatype(info.dtype), None, _Parameters(size))
    return Request([tensor], parameters=_Parameters(binary_data_output=True))


def _array(tensor: _Input, info: TensorInfo, raw: memoryview) -> NDArray[Any]:
    if _DTYPES.get(tensor.datatype) != info.dtype or not info.fits(tensor.shape):
        given = f"{tensor.datatype[:16]} {list(tensor.shape)}"
        raise InputError(f"{given} does not fit {info}, whose datatype is {_datatype(info.dtype)}.")
    try:
        # JSON keeps its own type, so that the pipeline can refuse what the input cannot hold.
        flat = np.frombuffer(raw, info.dtype) if tensor.data is None else np.array(tensor.data)
        return flat.reshape(tensor.shape).copy()  # The bytes may lie at any alignment.
    except ValueError as error:
        raise InputError(
            f"The data of {info.name!r} does not fill {list(tensor.shape)}."
        ) from error


def _check_outputs(request: Request, spec: PipelineSpec) -> None:
    names = [output.name for output in request.outputs]
    if len(set(names)) < len(names) or set(names) - {info.name for info in spec.outputs}:
        raise InputError(f"The model's outputs are {', '.join(map(str, spec.outputs))}.")
    if any(output.parameters.classification for output in request.outputs):
        raise InputError("Triton's classification extension is not offered. Use /v1 for labels.")
