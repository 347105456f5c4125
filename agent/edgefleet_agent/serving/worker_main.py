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
from msgspec.structs import replace

from edgefleet_agent import heap
from edgefleet_agent.serving import v2
from edgefleet_agent.serving.children import live_as_a_child
from edgefleet_agent.serving.comparer import Comparer
from edgefleet_agent.serving.wire import (
    Answer,
    Compare,
    File,
    Infer,
    Load,
    Loaded,
    Meet,
    Question,
    RawFrame,
    Refusal,
    Stage,
    Started,
    receive,
    send,
)
from edgefleet_agent.shortage import shortage_behind
from edgefleet_common.errors import EdgefleetError, InputError, ModelError
from edgefleet_ota.known_answers import check_known_answers
from edgefleet_ota.manifest import manifest_path, parse_manifest
from edgefleet_ota.release import Artifact
from edgefleet_targets.inputs import Prepared
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.preprocess.buffers import frame_from_buffer
from edgefleet_targets.tasks import NotFiniteError, Prediction, Predictions, require_finite
from edgefleet_targets.tensors import Tensors

TIMED_RUNS = 7
IDLE_SECONDS = 5
ABSURD = 1e9  # No honest model need survive such an input.


def serve(link: socket.socket) -> None:
    load, _ = receive(link)
    assert isinstance(load, Load)
    send(link, Started())
    try:
        model = _Model(link, load)
        loaded = model.prove(load)
    except Exception as error:  # noqa: BLE001 - Whatever it is, the supervisor must hear of it.
        refusal = _refusal(error)
        send(link, replace(refusal, code=shortage_behind(error) or refusal.code))
        return
    heap.trim()
    send(link, loaded)
    reply: tuple[Answer | Refusal, bytes]
    while True:
        if not select.select([link], [], [], IDLE_SECONDS)[0]:
            heap.trim()
        request, data = receive(link)
        try:
            assert isinstance(request, Question)
            reply = model.answer(request, data)
        except InputError as error:
            reply = _refusal(error), b""
        except Exception as error:  # noqa: BLE001
            reply = replace(_refusal(error), still_works=model.still_works()), b""
        del data  # Before the reply, after which the supervisor measures this process.
        send(link, *reply)


class _Model:
    def __init__(self, link: socket.socket, load: Load) -> None:
        self._link, self._artifact = link, _artifact(load.release, load.target)
        release = self._artifact.release
        cache = release / ".cache" if os.access(release, os.W_OK) else None
        self._pipeline, self._execution = self._artifact.open(
            on_cpu=load.on_cpu, threads=load.threads, cache=cache
        )
        self._known_input = release / self._artifact.manifest.known_answers.cases[0].file
        self._comparer: Comparer | None = None

    def prove(self, load: Load) -> Loaded:
        pipeline, artifact, milliseconds = self._pipeline, self._artifact, None
        known, start, usual = artifact.manifest.known_answers, time.perf_counter(), 0.0
        if load.check_answers:
            check_known_answers(known, pipeline, artifact.release)
            usual = (time.perf_counter() - start) / len(known.cases)
            milliseconds = _time(pipeline, self._known_input) if load.measure else None
        takes_tensors = pipeline.spec.input_kind == "tensors"
        return Loaded(
            self._execution, milliseconds, v2.signature(pipeline.spec), takes_tensors, usual
        )

    def still_works(self) -> bool:
        try:
            self._pipeline.predict(self._known_input.read_bytes())
        except Exception:  # noqa: BLE001 - As for any request.
            return False
        return True

    def answer(self, request: Question, data: memoryview) -> tuple[Answer, bytes]:
        if isinstance(request, Infer):
            return self._infer(request, data)
        if isinstance(request, Compare):
            return self._compare(request, data), b""
        if isinstance(request, Meet):
            old = _artifact(request.release, request.target)
            self._comparer = Comparer(old, self._artifact, self._pipeline, request)
            return Answer(0, 0, fault=self._comparer.first_fault()), b""
        return self._predict(request, data)

    def _compare(self, request: Compare, data: memoryview) -> Answer:
        assert self._comparer is not None
        own, body = self.answer(asked := request.request, data)
        old, new = (
            msgspec.json.decode(it, type=list[Prediction])
            for it in (request.predictions, own.predictions or body)
        )

        def again(pipeline: Pipeline) -> Predictions:
            assert not isinstance(asked, Infer)
            return pipeline.answer(self._prepare(pipeline, asked, data))

        share, labels, fault = self._comparer.add(
            old, new, None if isinstance(asked, Infer) else again
        )
        in_doubt = self._comparer.is_in_doubt
        return Answer(0, 0, agreement=share, labels=labels, in_doubt=in_doubt, fault=fault)

    def _prepare(self, pipeline: Pipeline, request: File | RawFrame, data: memoryview) -> Prepared:
        if isinstance(request, File):
            with _reading(self._link):
                return pipeline.prepare(data)
        frame = frame_from_buffer(
            data, request.format, request.width, request.height, request.stride
        )
        return pipeline.prepare(frame._replace(yuv=request.yuv))

    def _predict(self, request: File | RawFrame, data: memoryview) -> tuple[Answer, bytes]:
        start, pipeline, task = time.perf_counter(), self._pipeline, self._pipeline.task
        prepared = self._prepare(pipeline, request, data)
        looks, ready = pipeline.input.looks(prepared), time.perf_counter()
        with _excusing(prepared.tensors):
            predictions = pipeline.answer(prepared)
        times, reply = _milliseconds(start, ready), task.reply(predictions)
        apart = None if reply is predictions else msgspec.json.encode(predictions)
        answer = Answer(*times, task.signals(predictions), looks, None, apart, key=task.reply_key)
        return answer, msgspec.json.encode(reply)

    def _infer(self, request: Infer, data: memoryview) -> tuple[Answer, bytes]:
        start, pipeline = time.perf_counter(), self._pipeline
        with _reading(self._link):
            asked, inputs = v2.read_request(data, request.header_length, pipeline.spec)
        ready = time.perf_counter()
        with _excusing(inputs):
            require_finite(outputs := pipeline.infer(inputs))
        prepare_ms, model_ms = _milliseconds(start, ready)
        version = self._artifact.manifest.version
        body, header_length = v2.write_reply(asked, outputs, request.model, version)
        # A limit is for one sample, and a caller's large batch is not the model's fault.
        samples = v2.batch_size(inputs, pipeline.spec)
        answer = Answer(prepare_ms, model_ms / samples, header_length=header_length)
        return _with_first_sample(answer, pipeline, request, inputs, outputs), body


def _with_first_sample(
    answer: Answer, pipeline: Pipeline, request: Infer, inputs: Tensors, outputs: Tensors
) -> Answer:
    """The signals that /v1 would give. The first sample of a batch stands for its request."""
    spec, task = pipeline.spec, pipeline.task
    geometry, looks = pipeline.input.inspect(inputs)
    answer = replace(answer, looks=looks)
    if not (task.has_classes or request.with_predictions):
        return answer
    real = pipeline.first_sample({it.name: it.to_real(outputs[it.name]) for it in spec.outputs})
    if v2.batch_size(inputs, spec) > 1:
        real = {name: value[:1] for name, value in real.items()}
    predictions = task.decode(real, geometry)
    encoded = msgspec.json.encode(predictions) if request.with_predictions else None
    return replace(answer, signals=task.signals(predictions), predictions=encoded)


def _artifact(release: str, target: str) -> Artifact:
    folder = Path(release)
    return Artifact(folder, parse_manifest((folder / manifest_path(target)).read_bytes()))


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


def _time(pipeline: Pipeline, sample: Path) -> float:
    prepared, times = pipeline.prepare(sample.read_bytes()), []
    for _ in range(TIMED_RUNS):
        start = time.perf_counter()
        pipeline.answer(prepared)
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times)


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, NotFiniteError):
        return Refusal(error.code, str(error), summary=str(error))
    if isinstance(error, EdgefleetError):
        return Refusal(error.code, str(error))
    return Refusal(ModelError.code, f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    live_as_a_child(serve)
