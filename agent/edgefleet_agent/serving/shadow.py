"""Tries a candidate on a model's inputs while the old release answers, and keeps the score.

The latest inputs stay in memory, so that a device can compare a new release at once and with no
network. A shadow takes a live input only when it is idle, so no caller ever waits for it.
"""

import threading
import time
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from edgefleet_agent.serving.call import Served
from edgefleet_agent.serving.shadow_rules import Evidence, ShadowRules, Verdict, judge_candidate
from edgefleet_agent.serving.wire import (
    Answer,
    Compare,
    Payload,
    Request,
    for_comparing,
    shared_memory_of,
)
from edgefleet_agent.serving.worker import ModelInstance, WorkerGoneError
from edgefleet_common.errors import InputError, ModelError
from edgefleet_ota.messages import Problem

MAX_INPUTS = 32
MAX_BYTES = 6 * 2**20  # One may take an eighth. A camera's frames are larger, but keep coming.
RECORDING_BYTES = 32 * 2**20
MAX_TRUE_LABELS = 1000
REST = 1.0  # After each input it rests for this many times as long, to leave the caches be.


class RecentInput(NamedTuple):
    id: str  # Of its prediction.
    request: Request
    data: Payload
    camera: str = ""


class RecentInputs:
    """A model's latest inputs, and the true labels that were posted for its answers."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inputs: deque[RecentInput] = deque()
        self._bytes, self._room, self._largest = 0, MAX_BYTES, MAX_BYTES // 8
        self._true_labels: OrderedDict[str, str] = OrderedDict()
        self.asked_at = -float("inf")

    def add(self, given: RecentInput) -> None:
        self.asked_at = time.monotonic()
        if len(given.data) <= self._largest:
            if shared_memory_of(given.data):  # Or its camera would need a new buffer each time.
                given = given._replace(data=bytes(given.data))
            with self._lock:
                self._inputs.append(given)
                self._bytes += len(given.data)
                self._trim()

    def has(self, count: int) -> bool:
        """Whether it holds that many inputs, or as many as it has room for."""
        with self._lock:
            is_full = bool(self._inputs) and self._bytes + len(self._inputs[-1].data) > self._room
            return is_full or len(self._inputs) >= min(count, MAX_INPUTS)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Keeps more and larger inputs for the length of the block."""
        self._room = self._largest = RECORDING_BYTES
        try:
            yield
        finally:
            with self._lock:
                self._room, self._largest = MAX_BYTES, MAX_BYTES // 8
                self._trim()

    def _trim(self) -> None:
        while len(self._inputs) > MAX_INPUTS or self._bytes > self._room:
            self._bytes -= len(self._inputs.popleft().data)

    def inputs(self) -> list[RecentInput]:
        """The inputs that it holds, without repeats."""
        with self._lock:
            inputs = list(self._inputs)
        return list({zlib.crc32(it.data): it for it in inputs}.values())

    def add_true_label(self, prediction: str, label: str) -> None:
        with self._lock:
            self._true_labels.setdefault(prediction, label)
            if len(self._true_labels) > MAX_TRUE_LABELS:
                self._true_labels.popitem(last=False)

    def true_labels(self) -> dict[str, str]:
        with self._lock:
            return dict(self._true_labels)


class Shadow:
    def __init__(
        self,
        running: ModelInstance,
        fallback_reason: str | None,
        rules: ShadowRules,
        recent: RecentInputs,
        seconds: float,
        on_disagreement: Callable[[Served, str, bytes], None],
    ) -> None:
        """`on_disagreement` also gets the candidate's version and its predictions."""
        self.running, self.fallback_reason, self.rules = running, fallback_reason, rules
        self.seen = Evidence()
        self._recent, self._seconds, self._on_disagreement = recent, seconds, on_disagreement
        self._thread = ThreadPoolExecutor(1, "shadow")
        self._idle = threading.Lock()
        self._rest_until = 0.0

    @property
    def wants_input(self) -> bool:
        if self._idle.locked() or time.monotonic() < self._rest_until:
            return False
        verdict = self.verdict if self.rules.needed else None
        return not (verdict and (verdict.passed or verdict.fault))

    @property
    def verdict(self) -> Verdict:
        verdict = judge_candidate(self.rules, self.seen, self._recent.true_labels())
        if cause := self.running.worker.death():
            died = Problem("crashed", f"It died while shadowing. {cause}")
            return Verdict(verdict.agreement, fault=died)
        return verdict

    def offer(self, served: Served) -> None:
        if self._idle.acquire(blocking=False):
            self._thread.submit(self._compare_and_rest, served)

    def compare(self, served: Served) -> None:
        """Has the candidate answer an input, and scores it against the old release's answer."""
        try:
            question = Compare(for_comparing(served.request), served.predictions)
            answer, _ = self.running.worker.ask(question, served.data, self._seconds)
        except (InputError, ModelError):  # The old release could answer it.
            answer = Answer(0, 0, agreement=0.0)
        except WorkerGoneError:
            return
        if answer.predictions:
            self._on_disagreement(served, self.running.installed.version, answer.predictions)
        self.seen = self.seen.adding(served.reply.id, answer)

    def close(self) -> None:
        self._idle.acquire()  # For good.
        self._thread.shutdown()

    def _compare_and_rest(self, served: Served) -> None:
        start = time.monotonic()
        try:
            self.compare(served)
        finally:
            self._rest_until = (now := time.monotonic()) + REST * (now - start)
            self._idle.release()
