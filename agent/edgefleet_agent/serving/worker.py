"""The supervisor's handle on a worker process. A native crash, hang or leak costs one worker."""

import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Protocol

import psutil

from edgefleet_agent.serving import children
from edgefleet_agent.serving.wire import (
    Answer,
    Load,
    Loaded,
    Message,
    Payload,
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

# Under memory pressure a candidate dies first, then a serving worker, and the supervisor last.
CANDIDATE_OOM_SCORE, SERVING_OOM_SCORE = 1000, 200
READING_SECONDS = 30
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


class StarvedError(CrashedError):
    """It lacked what any worker needs, which says nothing about its model."""

    code = ShortageError.code


class OutOfMemoryError(ModelError):
    code = TOO_MUCH_MEMORY


class KilledWhileReadingError(InputError):
    """From outside, so the input may not be the cause."""


class GoneError(EdgefleetError):
    """The worker had stopped before it saw the request. Ask its successor."""


class Worker(Protocol):
    loaded: Loaded
    killed_by_input: bool  # Its death then says nothing about the model.

    def ask(
        self, request: Question, data: Payload, seconds: float
    ) -> tuple[Answer, memoryview]: ...

    def death(self) -> str | None:
        """How it died, or None while it lives."""
        ...

    def memory_bytes(self) -> int: ...

    def promote(self) -> None: ...

    def stop(self) -> None:
        """Waits for the request in hand."""
        ...


@dataclass(frozen=True, eq=False)
class Running:
    installed: Installed
    worker: Worker
    fallback_reason: str | None = None  # Why it is not on its target's own processor.


# Takes what to load, a deadline in seconds, and a check that raises to call the load off.
Launcher = Callable[[Load, float, Callable[[], None]], Worker]


class ProcessWorker:
    def __init__(self, load: Load, seconds: float, check: Callable[[], None]) -> None:
        self._lock = threading.Lock()
        self._cause = ""
        self._was_killed = False  # From outside.
        self._memory = 0, 0.0  # And when it was measured.
        self.killed_by_input = False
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

    def ask(self, request: Question, data: Payload, seconds: float) -> tuple[Answer, memoryview]:
        with self._lock:
            if self.death():
                raise GoneError
            try:
                reply, body = self._exchange(request, data, seconds)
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
        if not isinstance(reply, Answer):
            raise _error(reply)
        return reply, body

    def death(self) -> str | None:
        status = self._process.poll()
        if status is None:
            return self._cause or None
        how = f"died of signal {-status}" if status < 0 else f"exited with status {status}"
        return self._cause or f"The worker {how}."

    def memory_bytes(self) -> int:
        """Between requests, because a large picture's pixels are not the model's."""
        if self._lock.acquire(blocking=False):
            try:
                self._measure()
            finally:
                self._lock.release()
        return 0 if self.death() else self._memory[0]

    def promote(self) -> None:
        self._set_oom_score(SERVING_OOM_SCORE)

    def stop(self) -> None:
        with self._lock:
            self._kill()
            if self._process.stdin:
                self._process.stdin.close()
            self._link.close()

    def _exchange(
        self, request: Question, data: Payload, seconds: float
    ) -> tuple[Message, memoryview]:
        reading = False
        try:
            self._link.settimeout(seconds)
            send(self._link, request, data)
            while isinstance((reply := receive(self._link))[0], Stage):
                reading = reply[0].reading
                self._link.settimeout(max(seconds, READING_SECONDS) if reading else seconds)
        except (OSError, EOFError) as error:
            if is_shortage(error):
                raise
            self.killed_by_input = reading
            if isinstance(error, TimeoutError):
                self._hung(f"It gave no answer within {self._link.gettimeout():g} s.")
            self._crashed()
        return reply

    def _measure(self) -> None:
        with suppress(psutil.Error, OSError, MemoryError):
            self._memory = psutil.Process(self._process.pid).memory_info().rss, time.monotonic()

    def _spawn(self, link: socket.socket) -> "subprocess.Popen[bytes]":
        return children.spawn("edgefleet_agent.serving.worker_main", link)

    def _load(self, load: Load, seconds: float, check: Callable[[], None]) -> Loaded:
        deadline, has_started = time.monotonic() + seconds, False

        def next_message() -> Message:
            while not select.select([self._link], [], [], 0.1)[0]:
                check()
                if time.monotonic() > deadline:
                    self._hung(f"It did not load within {seconds:g} s.")
            return receive(self._link)[0]

        try:
            send(self._link, load)
            has_started = isinstance(next_message(), Started)
            reply = next_message()
        except (ConnectionError, EOFError):
            self._crashed(CrashedError if has_started else StarvedError)
        if isinstance(reply, Loaded):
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
        self._cause = self._cause or cause
        self._process.kill()
        try:
            self._process.wait(DYING_SECONDS)
        except subprocess.TimeoutExpired:
            self._cause = self._cause or "The worker was killed, and has not ended."

    def _set_oom_score(self, score: int) -> None:
        with suppress(OSError):
            Path(f"/proc/{self._process.pid}/oom_score_adj").write_text(str(score))


def _error(reply: Message) -> EdgefleetError:
    assert isinstance(reply, Refusal)
    kinds = (InputError, TooLargeError, UnavailableError, WrongAnswersError)
    kind = {it.code: it for it in (*kinds, StarvedError, OutOfMemoryError)}.get(reply.code)
    return kind(reply.message) if kind else FailedError(reply)
