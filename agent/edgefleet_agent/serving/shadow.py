"""Shows a candidate a sample of inputs while the old release answers, and keeps the score.

It has a thread of its own and takes a live input only when idle, so no caller ever waits for it.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from edgefleet_agent.serving.recent import Input, Recent
from edgefleet_agent.serving.shadow_rules import Evidence, ShadowRules, Verdict, judge_candidate
from edgefleet_agent.serving.wire import Answer, Compare
from edgefleet_agent.serving.worker import GoneError, Running
from edgefleet_common.errors import InputError, ModelError
from edgefleet_ota.messages import Problem

REST = 1.0  # After each input it rests for this many times as long, to leave the caches be.


class Shadow:
    def __init__(
        self,
        running: Running,
        fallback_reason: str | None,
        rules: ShadowRules,
        recent: Recent,
        seconds: float,
    ) -> None:
        self.running, self.fallback_reason, self.rules = running, fallback_reason, rules
        self.seen = Evidence()
        self._recent, self._seconds = recent, seconds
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
        verdict = judge_candidate(self.rules, self.seen, self._recent.truths())
        if cause := self.running.worker.death():
            died = Problem("crashed", f"It died while shadowing. {cause}")
            return Verdict(verdict.agreement, fault=died)
        return verdict

    def offer(self, given: Input, predictions: bytes) -> None:
        if self._idle.acquire(blocking=False):
            self._thread.submit(self._take_turn, given, predictions)

    def compare(self, given: Input, predictions: bytes) -> None:
        """`predictions` are the old release's."""
        try:
            question = Compare(given.request, predictions)
            answer, _ = self.running.worker.ask(question, given.data, self._seconds)
        except (InputError, ModelError):  # The old release could answer it.
            answer = Answer(0, 0, agreement=0.0)
        except GoneError:
            return
        self.seen = self.seen.adding(given.id, answer)

    def close(self) -> None:
        self._idle.acquire()  # For good.
        self._thread.shutdown()

    def _take_turn(self, given: Input, predictions: bytes) -> None:
        start = time.monotonic()
        try:
            self.compare(given, predictions)
        finally:
            self._rest_until = (now := time.monotonic()) + REST * (now - start)
            self._idle.release()
