"""The agent's handle on a worker process. A native crash, hang or leak costs one worker."""

import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn, Protocol

import psutil

from edgefleet_agent.serving import children
from edgefleet_agent.serving.call import AbandonedError, Session
from edgefleet_agent.serving.wire import (
    Answer,
    BeginComparison,
    Cancel,
    Compare,
    End,
    Feed,
    Load,
    Loaded,
    Message,
    Open,
    Partial,
    Payload,
    Probe,
    Question,
    Refusal,
    Stage,
    Started,
    pair,
    receive,
    send,
)
from edgefleet_agent.shortage import TOO_MUCH_MEMORY, ShortageError, is_shortage
from edgefleet_common.errors import (
    EdgefleetError,
    InputError,
    ModelError,
    TooLargeError,
    UnavailableError,
)
from edgefleet_ota.errors import WrongAnswersError
from edgefleet_ota.messages import Installed
from edgefleet_targets.chat.spec import CHAT, ContextError
from edgefleet_targets.programs import CancelledError
from edgefleet_targets.speech.spec import SPEECH
from edgefleet_targets.tasks import Tuning

# Under memory pressure a candidate dies first, then a serving worker, and the agent last.
CANDIDATE_OOM_SCORE, SERVING_OOM_SCORE = 1000, 200
READING_SECONDS = 30
POLL_SECONDS = 0.1
DYING_SECONDS = 5  # A process inside a stuck driver outlives even SIGKILL.


class FailedError(ModelError):
    """The model failed on a request, and its worker lives. The message may quote the input."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message)
        self.summary, self.still_works = refusal.summary, refusal.still_works


class CrashedError(ModelError):
    code = "crashed"


class HungError(CrashedError):
    code = "hung"


class NoResourcesError(CrashedError):
    """The worker lacked what any worker needs, which says nothing about its model."""

    code = ShortageError.code


class OutOfMemoryError(ModelError):
    code = TOO_MUCH_MEMORY


class KilledWhileReadingError(InputError):
    """Another process killed the worker as it read the input, which may not be the cause."""


class WorkerGoneError(EdgefleetError):
    """The worker was stopped, or had died before it saw the request. Ask its successor."""


class Caller(NamedTuple):
    """Whom a worker is working for."""

    session: Session | None = None
    on_result: Callable[[Answer, memoryview], None] | None = None  # For those before the last.
    is_gone: Callable[[], bool] = lambda: False
    tuning: Tuning | None = None
    on_advance: Callable[[], None] = lambda: None


NOBODY = Caller()


class Worker(Protocol):
    loaded: Loaded

    @property
    def killed_by_input(self) -> bool:
        """Whether its death says nothing about the model."""
        ...

    def ask(
        self, question: Question, data: Payload, seconds: float, caller: Caller = NOBODY
    ) -> tuple[Answer, memoryview]:
        """Gives the last result. Each result that the caller takes must come within `seconds`."""
        ...

    def death(self) -> str | None:
        """How it died, or None while it lives."""
        ...

    def memory_bytes(self) -> int: ...

    def promote(self) -> None: ...

    def abort(self) -> None:
        """Kills it without waiting. The request in hand ends as a hang."""
        ...

    def stop(self) -> None:
        """Cancels the request in hand if it can, and waits for it. Hold no lock meanwhile."""
        ...


@dataclass(frozen=True, eq=False)
class ModelInstance:
    """An installed artifact, with the worker that has loaded it."""

    installed: Installed
    worker: Worker
    fallback_reason: str | None = None  # Why it is not on its target's own processor.
    threads: int = 0
    # An accelerator that holds one model at a time: the one that it is on, or that it waits for.
    holds: str | None = None
    awaits: str | None = None

    @property
    def is_generator(self) -> bool:
        return self.worker.loaded.contract.input_kind == CHAT

    @property
    def has_fixed_pace(self) -> bool:
        """Whether only its known inputs show how long it may go without advancing.

        A transcriber's longest step is its encoder. Its last step is a token, or a silence.
        """
        loaded = self.worker.loaded
        return loaded.contract.input_kind == SPEECH and loaded.usual_seconds > 0


# Takes what to load, a deadline in seconds, and a check that raises to call the load off.
Launcher = Callable[[Load, float, Callable[[], None]], Worker]


class ProcessWorker:
    def __init__(self, load: Load, seconds: float, check: Callable[[], None]) -> None:
        self._lock = threading.Lock()
        self.cause = ""  # Of its death, if the agent killed it.
        self._was_killed = False  # From outside.
        self._memory = 0, 0.0  # And when it was measured.
        self._sessions: set[Session] = set()  # Those that are open in it.
        self._can_cancel = self._is_stopping = self._is_aborted = False
        self.killed_by_input = False
        self._runtime: psutil.Process | None = None  # Where that is a process of its own.
        self._link, theirs = pair()
        with theirs:
            try:
                self._process = self._spawn(theirs)
            except BaseException:
                self._link.close()
                raise
        self._set_oom_score(CANDIDATE_OOM_SCORE)
        try:
            self.loaded = self._load(load, seconds, check)
        except BaseException:
            self.stop()
            raise

    def ask(
        self, question: Question, data: Payload, seconds: float, caller: Caller = NOBODY
    ) -> tuple[Answer, memoryview]:
        with self._lock:
            if self.death():
                raise WorkerGoneError
            try:
                for reply, body in self._exchange(question, data, seconds, caller):
                    if isinstance(reply, Partial) and caller.on_result:
                        caller.on_result(reply.answer, body)
            except CrashedError as error:
                if self.killed_by_input:
                    kind = KilledWhileReadingError if self._was_killed else InputError
                    raise kind(f"The input could not be read. {error}") from error
                raise
            except BaseException:
                # Or the next request would be given the answer to this one.
                self.killed_by_input = True
                self._kill("The agent could not finish a request, and stopped its worker.")
                raise
            if time.monotonic() > self._memory[1] + 1:
                self._measure()
        if isinstance(reply, Answer):
            return reply, body
        if isinstance(reply, Refusal) and reply.code == CancelledError.code:
            raise WorkerGoneError if self._is_stopping else AbandonedError("The caller has gone.")
        raise _error(reply)

    def death(self) -> str | None:
        status = self._process.poll()
        if status is None:
            return self.cause or None
        if self._runtime and status == 0:
            return self.cause or "The worker's runtime died."
        how = f"died of signal {-status}" if status < 0 else f"exited with status {status}"
        return self.cause or f"The worker {how}."

    def more_lanes(self) -> list["ProcessWorker"]:
        """Gives a handle on the same process for each further request that it takes at once."""
        pairs, lanes = [pair() for _ in range(self.loaded.lanes - 1)], []
        with suppress(ConnectionError):  # Its death shows with the first request.
            socket.send_fds(self._link, [b"+"], [theirs.fileno() for _, theirs in pairs])
        for link, theirs in pairs:
            theirs.close()
            lanes.append(lane := copy(self))
            lane._link, lane._lock, lane._sessions = link, threading.Lock(), set()
        return lanes

    def memory_bytes(self) -> int:
        """Its memory between requests, so that a large picture's pixels do not count."""
        if self._lock.acquire(blocking=False):
            try:
                self._measure()
            finally:
                self._lock.release()
        return 0 if self.death() else self._memory[0]

    def promote(self) -> None:
        self._set_oom_score(SERVING_OOM_SCORE)

    def abort(self) -> None:
        self._is_aborted = True
        self._process.kill()

    def cancel(self) -> None:
        self._is_stopping = True

    def stop(self) -> None:
        self.cancel()
        with self._lock:
            self._kill()
            if self._process.stdin:
                self._process.stdin.close()
            self._link.close()

    def _exchange(
        self, question: Question, data: Payload, seconds: float, caller: Caller
    ) -> Iterator[tuple[Message, memoryview]]:
        """Yields each result, or at the end a refusal."""
        reading, self._can_cancel = False, self.loaded.can_cancel
        try:
            self._link.settimeout(seconds)
            self._send(question, data, caller)
            while True:
                self._cancel_if_unwanted(caller)
                message, body = receive(self._link)
                if isinstance(message, Stage):
                    if message.advanced:
                        caller.on_advance()
                    else:
                        reading = message.reading
                    self._link.settimeout(max(seconds, READING_SECONDS) if reading else seconds)
                    continue
                yield message, body
                if not isinstance(message, Partial):
                    return
        except (OSError, EOFError) as error:
            if is_shortage(error):
                raise
            self.killed_by_input = reading
            if self._is_aborted:
                self._hung("It was stuck on a request, and was stopped.")
            if isinstance(error, TimeoutError):
                self._hung(f"It gave no answer within {self._link.gettimeout():g} s.")
            self._crashed()

    def _send(self, question: Question, data: Payload, caller: Caller) -> None:
        for ended in [it for it in self._sessions if it.has_ended]:
            self._sessions.remove(ended)
            send(self._link, End(ended.id))
        if isinstance(question, BeginComparison | Compare | Probe):
            send(self._link, question, data)
            return
        if (session := caller.session) and session not in self._sessions:
            self._sessions.add(session)
            send(self._link, Open(session.id))
        number, streams = session.id if session else None, caller.on_result is not None
        send(self._link, Feed(question, number, streams, caller.tuning), data)

    def _cancel_if_unwanted(self, caller: Caller) -> None:
        """Watches the caller until the worker's next message is there, if its work can stop."""
        deadline = time.monotonic() + (self._link.gettimeout() or 0)
        while self._can_cancel:
            if self._is_stopping or caller.is_gone():
                self._can_cancel = False
                send(self._link, Cancel())
            elif select.select([self._link], [], [], POLL_SECONDS)[0]:
                return
            elif time.monotonic() > deadline:
                raise TimeoutError

    def _measure(self) -> None:
        with suppress(psutil.Error, OSError, MemoryError):
            used = sum(psutil.Process(it).memory_info().rss for it in self._pids())
            self._memory = used, time.monotonic()

    def _pids(self) -> list[int]:
        return [self._process.pid, *([self._runtime.pid] if self._runtime else ())]

    def _spawn(self, link: socket.socket) -> "subprocess.Popen[bytes]":
        return children.spawn("edgefleet_agent.serving.worker_main", link)

    def _load(self, load: Load, seconds: float, check: Callable[[], None]) -> Loaded:
        deadline, has_started = time.monotonic() + seconds, False

        def next_message() -> Message:
            while not select.select([self._link], [], [], POLL_SECONDS)[0]:
                check()
                if time.monotonic() > deadline:
                    self._hung(f"It did not load within {seconds:g} s.")
            return receive(self._link)[0]

        try:
            send(self._link, load)
            has_started = isinstance(next_message(), Started)
            reply = next_message()
        except (ConnectionError, EOFError):
            self._crashed(CrashedError if has_started else NoResourcesError)
        if isinstance(reply, Loaded):
            with suppress(psutil.Error):
                self._runtime = (
                    psutil.Process(reply.runtime_process) if reply.runtime_process else None
                )
            return reply
        error = _error(reply)
        # Its own known answers are the only input that it has seen.
        raise ModelError(str(error)) if isinstance(error, InputError) else error

    def _hung(self, cause: str) -> NoReturn:
        self._kill(cause)
        raise HungError(cause)

    def _crashed(self, kind: type[CrashedError] = CrashedError) -> NoReturn:
        with suppress(subprocess.TimeoutExpired):
            self._was_killed = self._process.wait(1) == -signal.SIGKILL
        self._kill()
        raise kind(self.death())

    def _kill(self, cause: str = "") -> None:
        self.cause = self.cause or cause
        self._process.kill()
        try:
            self._process.wait(DYING_SECONDS)
        except subprocess.TimeoutExpired:
            self.cause = self.cause or "The worker was killed, and has not ended."
        deadline = time.monotonic() + DYING_SECONDS
        with suppress(psutil.Error):  # Its runtime dies with it. The next worker needs that memory.
            while (it := self._runtime) and it.is_running() and time.monotonic() < deadline:
                if it.status() == psutil.STATUS_ZOMBIE:
                    break
                time.sleep(0.01)

    def _set_oom_score(self, score: int) -> None:
        with suppress(OSError):
            for pid in self._pids():
                Path(f"/proc/{pid}/oom_score_adj").write_text(str(score))


def _error(reply: Message) -> EdgefleetError:
    assert isinstance(reply, Refusal)
    kinds = (InputError, TooLargeError, ContextError, UnavailableError, WrongAnswersError)
    kind = {it.code: it for it in (*kinds, NoResourcesError, OutOfMemoryError)}.get(reply.code)
    return kind(reply.message) if kind else FailedError(reply)
