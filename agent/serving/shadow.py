"""Shows a candidate a sample of live inputs while the old release answers, and keeps the score.

It has a thread of its own and takes an input only when idle, so no caller ever waits for it.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from agent.serving.wire import Compare, Payload, Request
from agent.serving.worker import GoneError, Running
from device_targets.errors import InputError, ModelError
from ota.assignment import Shadowing
from ota.messages import Agreement, Problem

REST = 1.0  # After each input it rests for this many times as long, to leave the caches be.


class Shadow:
    def __init__(
        self, running: Running, compromise: str | None, terms: Shadowing, seconds: float
    ) -> None:
        self.running, self.compromise, self.terms = running, compromise, terms
        self._seconds = seconds
        self._thread = ThreadPoolExecutor(1, "shadow")
        self._idle = threading.Lock()
        self._rest_until = 0.0
        self._score = 0, 0.0  # Inputs that were evidence, and the sum of their agreement.

    @property
    def wants_input(self) -> bool:
        free = not self._idle.locked() and time.monotonic() >= self._rest_until
        return free and self._score[0] < self.terms.samples

    @property
    def agreement(self) -> Agreement:
        compared, total = self._score
        return Agreement(compared, self.terms.samples, round(total / max(compared, 1), 4))

    @property
    def has_passed(self) -> bool:
        return self._score[0] >= self.terms.samples and self.fault is None

    @property
    def fault(self) -> Problem | None:
        """Known as soon as even perfect agreement on the remaining inputs could not save it."""
        if cause := self.running.worker.death():
            return Problem("crashed", f"It died while shadowing. {cause}")
        (compared, total), terms = self._score, self.terms
        if total + terms.samples - compared >= terms.min_agreement * terms.samples - 1e-9:
            return None
        return Problem(
            "disagrees",
            f"Its agreement with the old release was {total / compared:.0%} over {compared} live "
            f"inputs, and {terms.min_agreement:.0%} is needed.",
        )

    def offer(self, request: Request, data: Payload, predictions: bytes) -> None:
        if self._idle.acquire(blocking=False):
            self._thread.submit(self._compare, Compare(request, predictions), data)

    def close(self) -> None:
        self._idle.acquire()  # For good.
        self._thread.shutdown()

    def _compare(self, request: Compare, data: Payload) -> None:
        start, agreement = time.monotonic(), None
        try:
            agreement = self.running.worker.ask(request, data, self._seconds)[0].agreement
        except (InputError, ModelError):  # The old release could answer it.
            agreement = 0.0
        except GoneError:
            pass
        finally:
            if agreement is not None:
                self._score = self._score[0] + 1, self._score[1] + agreement
            self._rest_until = (now := time.monotonic()) + REST * (now - start)
            self._idle.release()
