"""The worker process: loads one artifact, proves it, then answers until its supervisor goes."""

import os
import select
import socket
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from agent import heap
from agent.serving import v2
from agent.serving.children import live_as_a_child
from agent.serving.wire import (
    Answer,
    Compare,
    File,
    Infer,
    Load,
    Loaded,
    RawFrame,
    Refusal,
    Request,
    Stage,
    receive,
    send,
)
from device_targets.errors import EdgefleetError, InputError, ModelError
from device_targets.pipeline import Pipeline
from device_targets.preprocess.buffers import frame_from_buffer
from device_targets.preprocess.geometry import place
from device_targets.tasks import Prediction, require_finite
from device_targets.tensors import Tensors
from ota.known_answers import check_known_answers
from ota.manifest import manifest_path, parse_manifest
from ota.release import Artifact

TIMED_RUNS = 7
IDLE_SECONDS = 5
ABSURD = 1e9  # No honest model need survive such an input.


def serve(link: socket.socket) -> None:
    request, _ = receive(link)
    assert isinstance(request, Load)
    try:
        pipeline, version, loaded = _load(request)
    except Exception as error:  # noqa: BLE001 - Whatever it is, the supervisor must hear of it.
        send(link, _refusal(error))
        return
    heap.trim()
    send(link, loaded)
    reply: tuple[Answer | Refusal, bytes]
    while True:
        if not select.select([link], [], [], IDLE_SECONDS)[0]:
            heap.trim()
        request, data = receive(link)
        try:
            assert isinstance(request, Compare | Infer | File | RawFrame)
            reply = _answer(link, pipeline, request, data, version)
        except Exception as error:  # noqa: BLE001
            reply = _refusal(error), b""
        del data  # Before the reply, after which the supervisor measures this process.
        send(link, *reply)


def _answer(
    link: socket.socket,
    pipeline: Pipeline,
    request: Request | Compare,
    data: memoryview,
    version: str,
) -> tuple[Answer, bytes]:
    if isinstance(request, Infer):
        return _infer(link, pipeline, request, data, version)
    if not isinstance(request, Compare):
        return _predict(link, pipeline, request, data)
    own, body = _answer(link, pipeline, request.request, data, version)
    old, new = (
        msgspec.json.decode(it, type=list[Prediction])
        for it in (request.predictions, own.predictions or body)
    )
    return Answer(own.prepare_ms, own.model_ms, agreement=pipeline.task.agreement(old, new)), b""


def _predict(
    link: socket.socket, pipeline: Pipeline, request: File | RawFrame, data: memoryview
) -> tuple[Answer, bytes]:
    start = time.perf_counter()
    if isinstance(request, RawFrame):
        frame = frame_from_buffer(
            data, request.format, request.width, request.height, request.stride
        )
        prepared = pipeline.prepare(frame, yuv=request.yuv)
    else:
        with _reading(link):
            prepared = pipeline.prepare(data)
    looks, ready = pipeline.looks(prepared), time.perf_counter()
    with _excusing(prepared.tensors):
        predictions = pipeline.answer(prepared)
    task, times = pipeline.task, _milliseconds(start, ready)
    reply = task.reply(predictions)
    apart = None if reply is predictions else msgspec.json.encode(predictions)
    answer = Answer(*times, task.signals(predictions).best, looks, None, apart, key=task.reply_key)
    return answer, msgspec.json.encode(reply)


def _infer(
    link: socket.socket, pipeline: Pipeline, request: Infer, data: memoryview, version: str
) -> tuple[Answer, bytes]:
    start = time.perf_counter()
    with _reading(link):
        asked, inputs = v2.read_request(data, request.header_length, pipeline.spec)
    ready = time.perf_counter()
    with _excusing(inputs):
        require_finite(outputs := pipeline.infer(inputs))
    prepare_ms, model_ms = _milliseconds(start, ready)
    body, header_length = v2.write_reply(asked, outputs, request.model, version)
    # A limit is for one sample, and a caller's large batch is not the model's fault.
    samples = v2.batch_size(inputs, pipeline.spec)
    decoded = _first_predictions(pipeline, outputs, samples) if request.with_predictions else None
    return Answer(prepare_ms, model_ms / samples, None, None, header_length, decoded), body


def _first_predictions(pipeline: Pipeline, outputs: Tensors, samples: int) -> bytes:
    first = {
        info.name: info.to_real(outputs[info.name][:1] if samples > 1 else outputs[info.name])
        for info in pipeline.spec.outputs
    }
    image = pipeline.spec.image
    return msgspec.json.encode(
        pipeline.task.decode(first, place(image, *image.size) if image else None)
    )


@contextmanager
def _reading(link: socket.socket) -> Iterator[None]:
    send(link, Stage(reading=True))
    try:
        yield
    except MemoryError as error:
        raise InputError("The input needs more memory than this device has.") from error
    send(link, Stage(reading=False))


@contextmanager
def _excusing(inputs: Tensors) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        if any(it.dtype.kind == "f" and float(abs(it).max()) > ABSURD for it in inputs.values()):
            raise InputError(
                f"The input holds numbers too large to compute with. {error}"
            ) from error
        raise


def _milliseconds(start: float, ready: float) -> tuple[float, float]:
    return (ready - start) * 1000, (time.perf_counter() - ready) * 1000


def _load(request: Load) -> tuple[Pipeline, str, Loaded]:
    release = Path(request.release)
    manifest = parse_manifest((release / manifest_path(request.target)).read_bytes())
    cache = release / ".cache" if os.access(release, os.W_OK) else None
    pipeline, execution = Artifact(release, manifest).open(
        on_cpu=request.on_cpu, threads=request.threads, cache=cache
    )
    milliseconds = None
    if request.check_answers:
        check_known_answers(manifest.known_answers, pipeline, release)
        if request.measure:
            milliseconds = _time(pipeline, release / manifest.known_answers.cases[0].file)
    return pipeline, manifest.version, Loaded(execution, milliseconds, v2.signature(pipeline.spec))


def _time(pipeline: Pipeline, sample: Path) -> float:
    prepared, times = pipeline.prepare(sample.read_bytes()), []
    for _ in range(TIMED_RUNS):
        start = time.perf_counter()
        pipeline.answer(prepared)
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times)


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, EdgefleetError):
        return Refusal(error.code, str(error))
    return Refusal(ModelError.code, f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    live_as_a_child(serve)
