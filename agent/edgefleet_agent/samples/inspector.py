"""The agent's handle on the process that looks into samples, at a low priority.

No model's worker does this, so no caller waits for it, and a bad file or label costs no answer.
The process starts on use, and is stopped when idle to give its memory back.
"""

import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from edgefleet_agent.serving import children, wire
from edgefleet_agent.serving.call import NotServingError
from edgefleet_agent.serving.wire import File, Payload, RawFrame, Refusal
from edgefleet_agent.sharing import Regions
from edgefleet_common.errors import InputError
from edgefleet_ota.samples import Answer
from edgefleet_targets.tasks import OutputSpec
from edgefleet_targets.tracking.tracker import Box

T = TypeVar("T")

IDLE_SECONDS = 60
ANSWER_SECONDS = 60


class Look(msgspec.Struct, frozen=True, tag=True):
    """Asks for a picture's fingerprint, and for a raw frame as a file. Its bytes follow."""

    request: File | RawFrame
    others: bytes  # Fingerprints, of which it may be a duplicate.


class Looked(msgspec.Struct, frozen=True, tag=True):
    """A raw frame's JPEG follows, unless it is a duplicate."""

    fingerprint: bytes
    is_duplicate: bool
    suffix: str


class Hide(msgspec.Struct, frozen=True, tag=True):
    """Asks for a JPEG of the picture that follows, with parts of it hidden."""

    regions: list[Regions]  # What lies outside any one of these is painted over.
    boxes: list[Box]  # Blurred.


class Hidden(msgspec.Struct, frozen=True, tag=True):
    """The JPEG follows."""

    size: tuple[int, int]  # Height and width.


class TaskOf(msgspec.Struct, frozen=True):
    """A release's task."""

    name: str
    output: OutputSpec
    labels: tuple[str, ...]


class Judge(msgspec.Struct, frozen=True, tag=True):
    """Asks how right answers are. A truth follows, as an application posted it."""

    task: TaskOf
    answer: bytes | None
    first_class: int | None  # All that is known of an answer that has been forgotten.


class Judged(msgspec.Struct, frozen=True, tag=True):
    truth: Answer
    rightness: float | None  # None if too little is known of the answer.
    # False where a forgotten answer's first class happened to settle it. Those are no fair sample.
    counts: bool = True


class Contest(msgspec.Struct, frozen=True, tag=True):
    """Asks how right two releases are on one sample."""

    tasks: tuple[TaskOf, TaskOf]
    answers: tuple[bytes, bytes]
    truth: Answer


class Contested(msgspec.Struct, frozen=True, tag=True):
    thresholds: tuple[float, float]
    served: tuple[float, float]
    at_stricter: tuple[float, float]  # Of the thresholds.
    is_whole: bool  # The truth judges all that the answers say.


Question = Look | Hide | Judge | Contest
_REPLIES: msgspec.msgpack.Decoder[Looked | Hidden | Judged | Contested | Refusal] = (
    msgspec.msgpack.Decoder(Looked | Hidden | Judged | Contested | Refusal)
)


class InspectorError(NotServingError):
    """It says nothing about the input, which may be tried again."""


class Inspector:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._used = 0.0

    def ask(self, question: Question, kind: type[T], data: Payload = b"") -> tuple[T, bytes]:
        """Raises InputError if the picture or the truth cannot be read."""
        with self._lock:
            try:
                if self._running and self._running[0].poll() is not None:
                    self._stop()
                _, link = self._running = self._running or _start()
                wire.send(link, question, data)
                reply, body = wire.receive_with(link, _REPLIES)
            except (OSError, EOFError) as error:
                self._stop()
                raise InspectorError("The device could not look into it. Try again.") from error
            except BaseException:
                self._stop()  # Or the next question would be given this reply.
                raise
            finally:
                self._used = time.monotonic()
        if isinstance(reply, Refusal):
            raise (InputError if reply.code == InputError.code else InspectorError)(reply.message)
        assert isinstance(reply, kind)
        return reply, bytes(body)

    def stop_if_idle(self, seconds: float = IDLE_SECONDS) -> None:
        with self._lock:
            if time.monotonic() >= self._used + seconds:
                self._stop()

    def _stop(self) -> None:
        if self._running:
            (process, link), self._running = self._running, None
            process.kill()
            process.communicate()
            link.close()


def _start() -> "tuple[subprocess.Popen[bytes], socket.socket]":
    link, theirs = wire.pair()
    with theirs:
        process = children.spawn("edgefleet_agent.samples.inspector_main", theirs)
    link.settimeout(ANSWER_SECONDS)
    with suppress(OSError):  # When memory is short, it dies before any model.
        Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")
    return process, link
