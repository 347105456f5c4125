"""The worker process: loads one artifact, proves it, then answers until the agent goes."""

import os
import select
import socket
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgefleet_agent import heap
from edgefleet_agent.serving import v2
from edgefleet_agent.serving.children import run_as_child
from edgefleet_agent.serving.program_comparer import ProgramComparer
from edgefleet_agent.serving.wire import (
    Answer,
    BeginComparison,
    Cancel,
    Chat,
    Compare,
    Contract,
    End,
    Feed,
    Infer,
    Load,
    Loaded,
    Message,
    Open,
    Partial,
    Probe,
    RawFrame,
    Refusal,
    Request,
    Stage,
    Started,
    Transcribe,
    receive,
    send,
)
from edgefleet_agent.shortage import shortage_behind
from edgefleet_agent.state.intact import is_intact
from edgefleet_agent.state.sealing.memory_folder import await_filled
from edgefleet_common.errors import EdgefleetError, InputError, ModelError
from edgefleet_ota.errors import WrongAnswersError
from edgefleet_ota.known_answers import KnownAnswerCheck
from edgefleet_ota.manifest import manifest_path, parse_manifest
from edgefleet_ota.release import CACHE_FOLDER, Artifact
from edgefleet_targets.preprocess.frames import frame_from_buffer
from edgefleet_targets.programs import CancelledError, Item, Program, Session, Stream
from edgefleet_targets.speech.spec import Recording
from edgefleet_targets.tasks import NotFiniteError, Prediction, Predictions, require_finite
from edgefleet_targets.tasks.regression import Regression
from edgefleet_targets.tensors import Tensors

TIMED_RUNS = 7
IDLE_SECONDS = 5
DISAGREEMENT = 0.9  # Under this agreement, the input is worth a look.
ADVANCE_SECONDS = 0.1
MOST_RETRIED_WINDOWS = 16  # A comparison tries no other settings on a longer input.
ABSURD = 1e9  # No honest model need survive such an input.

_Reply = tuple[Answer, bytes]


def serve(link: socket.socket) -> None:
    load, _ = receive(link)
    assert isinstance(load, Load)
    send(link, Started())
    try:
        model = _Model(link, load)
        loaded = model.prove(load)
    except Exception as error:  # noqa: BLE001 - Whatever it is, the agent must hear of it.
        refusal = _refusal(error)
        send(link, replace(refusal, code=shortage_behind(error) or refusal.code))
        return
    heap.trim()
    send(link, loaded)
    lanes = socket.recv_fds(link, 1, loaded.lanes - 1)[1] if loaded.lanes > 1 else []
    for lane in (socket.socket(fileno=it) for it in lanes):
        threading.Thread(target=_serve_lane, args=(lane, model.on(lane)), daemon=True).start()
    try:
        _answer_all(link, model)
    finally:
        model.close()


def _serve_lane(link: socket.socket, model: "_Model") -> None:
    with link, suppress(EOFError, OSError):
        _answer_all(link, model)


def _answer_all(link: socket.socket, model: "_Model") -> None:
    while True:
        if not select.select([link], [], [], IDLE_SECONDS)[0]:
            heap.trim()
        message, data = receive(link)
        reply = model.handle(message, data)
        del data  # Before the reply, after which the agent measures this process.
        if reply:
            send(link, *reply)


class _LinkStream(Stream):
    """Sends one input's early results to the agent, and hears if it cancels the input."""

    def __init__(self, link: socket.socket, encode: Callable[[Predictions], _Reply] | None) -> None:
        self._link, self._encode, self._is_cancelled = link, encode, False
        self._advanced = time.monotonic()

    def emit(self, predictions: Predictions) -> None:
        self.check()
        if self._encode:
            answer, body = self._encode(predictions)
            send(self._link, Partial(answer), body)

    def advance(self) -> None:
        self.check()
        if (now := time.monotonic()) > self._advanced + ADVANCE_SECONDS:
            self._advanced = now
            send(self._link, Stage(reading=False, advanced=True))

    def check(self) -> None:
        if not self._is_cancelled and select.select([self._link], [], [], 0)[0]:
            self._is_cancelled = isinstance(
                receive(self._link)[0], Cancel
            )  # Nothing else can come.
        if self._is_cancelled:
            raise CancelledError("The request was cancelled.")


class _Model:
    def __init__(self, link: socket.socket, load: Load) -> None:
        self._link, self._artifact = link, _artifact(load.release, load.target, load.unsealed)
        folder = self._artifact.private_folder
        if load.unsealed:
            await_filled(folder)
        cache = folder / CACHE_FOLDER if os.access(folder, os.W_OK) else None
        self._program, self._execution = self._artifact.open_program(
            on_cpu=load.on_cpu, threads=load.threads, cache=cache, allow_code=load.allow_code
        )
        self._sessions: dict[int, Session] = {}
        self._comparer: ProgramComparer | None = None
        self._checks: list[KnownAnswerCheck] = []
        self._probes = 0
        self._links = [link]  # Of every lane.
        self._server = self._program.main.server if self._program.main.spec.chat else None  # type: ignore[attr-defined]
        if self._server:
            self._server.process.on_exit = self._hang_up

    def on(self, link: socket.socket) -> "_Model":
        """The same model, for another lane."""
        (other := copy(self))._link = link
        self._links.append(link)
        return other

    def close(self) -> None:
        if self._server:
            self._server.close()

    def _hang_up(self) -> None:
        """Its runtime has died, which the agent must see as the worker's own crash."""
        for link in self._links:
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def prove(self, load: Load) -> Loaded:
        program, artifact, milliseconds = self._program, self._artifact, None
        start, usual, spec = time.perf_counter(), 0.0, program.main.spec
        if load.check_answers:
            self._checks = artifact.prove(program)
            usual = (time.perf_counter() - start) / len(artifact.manifest.known_answers.cases)
            milliseconds = _time(program, artifact.known_input()) if load.measure else None
        labels, task = tuple(artifact.labels()), program.main.task
        takes = spec.image, spec.audio, spec.rows
        values = tuple(task.usual) if isinstance(task, Regression) else ()
        contract = Contract(v2.signature(spec), spec.task, spec.input_kind, labels, *takes, values)
        can_cancel = bool(program.steps or spec.audio or spec.chat or spec.speech)
        may_rewrite = any(it.may_rewrite for it in program.steps)
        return Loaded(
            self._execution,
            milliseconds,
            contract,
            usual,
            can_cancel,
            task.has_classes,
            may_rewrite,
            program.has_tiles,
            task.has_boxes,
            task.is_one_class,
            task.boxes_cover_all,
            spec.chat.concurrency if spec.chat else 1,
            self._server.process.pid if self._server else None,
        )

    def handle(self, message: Message, data: memoryview) -> tuple[Answer | Refusal, bytes] | None:
        match message:
            case Open(session):
                self._sessions[session] = self._program.open()
            case End(session):
                self._sessions.pop(session).close()
            case Probe():
                return self._probe() or Answer(0, 0), b""
            case Feed() | BeginComparison() | Compare():
                try:
                    return self._answer(message, data)
                except (InputError, CancelledError) as error:
                    return _refusal(error), b""
                except Exception as error:  # noqa: BLE001 - The agent must hear of it.
                    return replace(_refusal(error), still_works=self._probe() is None), b""
        return None  # Also for a `Cancel` that crossed its answer.

    def _probe(self) -> Refusal | None:
        """Asks each model and the program its next known input. A damaged one shows nothing."""
        self._probes += 1
        try:
            for check in self._checks:
                index = (self._probes - 1) % len(check.known.cases)
                path = check.known.cases[index].file
                file = next(it for it in self._artifact.manifest.files if it.path == path)
                if is_intact(self._artifact.release, file):
                    check.repeat(index, _LinkStream(self._link, None).advance)
        except (OSError, CancelledError):  # Neither is a failure of the model.
            return None
        except WrongAnswersError as error:
            return Refusal(ModelError.code, str(error), summary="Its answer is wrong.")
        except Exception as error:  # noqa: BLE001 - As for any request.
            return replace(_refusal(error), code=ModelError.code)
        return None

    def _answer(self, message: Feed | BeginComparison | Compare, data: memoryview) -> _Reply:
        if self._server:
            self._server.ping()
        if isinstance(message, Compare):
            return self._compare(message, data), b""
        if isinstance(message, BeginComparison):
            old = _artifact(message.release, message.target)
            self._comparer = ProgramComparer(old, self._artifact, self._program, message)
            return Answer(0, 0, fault=self._comparer.first_fault()), b""
        if isinstance(message.request, Infer):
            return self._infer(message.request, data)
        if isinstance(message.request, Chat):
            from edgefleet_agent.serving.chat import answer_chat

            model, link = self._program.main, self._link
            return answer_chat(
                model, message.request, data, link, _LinkStream(link, None), _reading
            )
        return self._feed(message, data)

    def _feed(self, feed: Feed, data: memoryview) -> _Reply:
        start, program, task = time.perf_counter(), self._program, self._program.main.task
        item = self._read(program, feed.request, data)
        item.tuning = feed.tuning
        looks, ready = program.main.input.looks(item.prepared), time.perf_counter()
        ranges = zip(looks or (), self._artifact.manifest.usual_looks, strict=False)
        is_novel = any(not low <= it <= high for it, (low, high) in ranges)

        def encode(predictions: Predictions) -> _Reply:
            (prepare_ms, model_ms), reply = _milliseconds(start, ready), task.reply(predictions)
            model_ms -= item.tuning_seconds * 1000
            own = predictions if item.untuned is None else item.untuned
            apart = None if reply is own else msgspec.json.encode(own)
            windows = item.prepared.window_count  # A limit is for one, as in a batch.
            answer = Answer(
                prepare_ms,
                model_ms / windows,
                task.signals(own),
                looks,
                predictions=apart,
                samples=windows,
                key=task.reply_key,
                sureness=task.sureness(own),
                is_novel=is_novel,
                is_one_class=task.is_one_class,
                tokens=item.prepared.tokens or 0,
            )
            return answer, msgspec.json.encode(reply)

        stream = _LinkStream(self._link, encode if feed.stream else None)
        run = program.answer if feed.session is None else self._sessions[feed.session].feed
        with _blaming_huge_numbers(item.prepared.tensors):
            return encode(run(item, stream))

    def _read(self, program: Program, request: Request, data: memoryview) -> Item:
        if isinstance(request, RawFrame):
            if program.steps:  # One may keep the frame, whose shared memory is used again.
                data = memoryview(bytes(data))
            frame = frame_from_buffer(
                data, request.format, request.width, request.height, request.stride
            )
            return program.read(frame._replace(yuv=request.yuv))
        with _reading(self._link):
            if not isinstance(request, Transcribe):
                return program.read(data)
            if not program.main.spec.speech:
                raise InputError("This model transcribes nothing. See /v1/models.")
            return program.read(Recording(data, request.language, request.prompt))

    def _compare(self, compare: Compare, data: memoryview) -> Answer:
        assert self._comparer is not None
        own, body = self._answer(Feed(request := compare.request), data)

        def read(program: Program) -> Item:
            return self._read(program, request, data)

        answers = compare.predictions, own.predictions or body
        old, new = (msgspec.json.decode(it, type=list[Prediction]) for it in answers)
        only_once = isinstance(request, Infer) or own.samples > MOST_RETRIED_WINDOWS
        found = self._comparer.add(old, new, None if only_once else read)
        differs = found.agreement is not None and found.agreement < DISAGREEMENT
        return replace(found, predictions=answers[1]) if differs else found

    def _infer(self, request: Infer, data: memoryview) -> _Reply:
        """Raw tensors go to the main model, and through no step."""
        start, pipeline = time.perf_counter(), self._program.main
        with _reading(self._link):
            asked, inputs = v2.read_request(data, request.header_length, pipeline.spec)
        ready = time.perf_counter()
        with _blaming_huge_numbers(inputs):
            require_finite(outputs := pipeline.infer(inputs))
        prepare_ms, model_ms = _milliseconds(start, ready)
        version = self._artifact.manifest.version
        body, header_length = v2.write_reply(asked, outputs, request.model, version)
        # A limit is for one sample, and a caller's large batch is not the model's fault.
        samples = v2.batch_size(inputs, pipeline.spec)
        answer = Answer(
            prepare_ms, model_ms / samples, header_length=header_length, samples=samples
        )
        return v2.with_first_sample(answer, pipeline, request, inputs, outputs), body


def _artifact(release: str, target: str, unsealed: str | None = None) -> Artifact:
    folder = Path(release)
    manifest = parse_manifest((folder / manifest_path(target)).read_bytes())
    return Artifact(folder, manifest, Path(unsealed) if unsealed else None)


@contextmanager
def _reading(link: socket.socket) -> Iterator[None]:
    send(link, Stage(reading=True))
    try:
        yield
    except MemoryError as error:
        raise InputError("The input needs more memory than this device has.") from error
    send(link, Stage(reading=False))


@contextmanager
def _blaming_huge_numbers(inputs: Tensors) -> Iterator[None]:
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


def _time(program: Program, sample: bytes) -> float:
    item, times = program.read(sample), []
    for _ in range(TIMED_RUNS):
        start = time.perf_counter()
        program.answer(copy(item))
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times)


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, NotFiniteError):
        return Refusal(error.code, str(error), summary=str(error))
    if isinstance(error, EdgefleetError):
        return Refusal(error.code, str(error))
    return Refusal(ModelError.code, f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    run_as_child(serve)
