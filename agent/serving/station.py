"""One model's place on the device: the worker that answers, and the one kept ready behind it.

Workers change between requests, never during one, so a switch drops nothing.
"""

import copy
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from agent.monitoring.tally import Ledger, Tally
from agent.serving.shadow import Shadow
from agent.serving.wire import Answer, Infer, Payload, Request
from agent.serving.worker import CrashedError, GoneError, Running
from agent.update.health import Health
from device_targets.errors import EdgefleetError, ModelError
from ota.assignment import Limits
from ota.messages import Installed
from ota.telemetry import Metrics, bucket_of

WAIT_FOR_A_WORKER_SECONDS = 30


class NotServingError(EdgefleetError):
    code = "not_serving"


class Reply(NamedTuple):
    installed: Installed
    answer: Answer
    body: memoryview


class Station:
    def __init__(self, name: str, trouble: Callable[[], None]) -> None:
        self.name = name
        self.active: Running | None = None
        self.standby: Running | None = None
        self.shadow: Shadow | None = None
        self.outage: str | None = None  # Why nothing can be loaded. Requests then do not wait.
        self.limits = Limits()
        self._health = Health(time.monotonic())
        self._trouble = trouble
        self._changed = threading.Condition()
        self._ledger = Ledger()

    @property
    def workers(self) -> list[Running]:
        shadow = self.shadow
        return [it for it in (self.active, self.standby, shadow.running if shadow else None) if it]

    @property
    def is_ready(self) -> bool:
        return any(it and not it.worker.death() for it in (self.active, self.standby))

    def ask(self, request: Request, data: Payload) -> Reply:
        """If the model is at fault the standby answers, or after a crash the next worker."""
        shadow = self.shadow
        if shadow is None or not shadow.wants_input:
            return self._ask(request, data)
        request = replace(request, with_predictions=True) if isinstance(request, Infer) else request
        reply = self._ask(request, data)
        shadow.offer(request, data, reply.answer.predictions or bytes(reply.body))
        return reply

    def _ask(self, request: Request, data: Payload) -> Reply:
        failure: ModelError | None = None
        failed: Running | None = None
        while True:
            running = self.await_worker(besides=failed, failure=failure)
            start = time.perf_counter()
            try:
                answer, body = running.worker.ask(request, data, self.limits.request_seconds)
            except GoneError:
                continue
            except ModelError as error:
                self._count(running, 0, error)
                self._trouble()
                if failure:
                    raise
                failure, failed = error, running
            else:
                self._count(running, (time.perf_counter() - start) * 1000, answer)
                return Reply(running.installed, answer, body)

    def place(self, running: Running, *, keep_old_ready: bool = False) -> None:
        """Make `running` the one that answers. A new worker for one artifact keeps its past."""
        running.worker.promote()
        with self._changed:
            old, before = self.active, (self.active, self.standby)
            if old is None or old.installed != running.installed:
                self._health = Health(time.monotonic())
                self.standby = old if keep_old_ready else None
            self.active, self.outage = running, None
            self._changed.notify_all()
            self._ledger.keep_only({it.installed for it in (running, *before) if it})
            retired = [it for it in before if it and it not in (self.active, self.standby)]
        for it in retired:
            it.worker.stop()

    def give_up(self, reason: str) -> None:
        with self._changed:
            self.outage = reason
            self._changed.notify_all()

    def release_standby(self) -> None:
        with self._changed:
            standby, self.standby = self.standby, None
        if standby:
            standby.worker.stop()

    def close(self) -> None:
        self.give_up("The agent is stopping.")
        self.release_standby()
        for running in self.workers:
            running.worker.stop()

    def health(self) -> Health:
        with self._changed:
            return Health(**{**vars(self._health), "latency": self._health.latency.copy()})

    def note_crash(self, cause: str) -> None:
        with self._changed:
            self._health.crashes += 1
            self._health.last_trouble = cause

    def forget_health(self) -> None:
        with self._changed:
            self._health = Health(time.monotonic())

    def totals(self) -> dict[Installed, Tally]:
        with self._changed:
            return copy.deepcopy(dict(self._ledger.totals))

    def take_metrics(self, *, summaries: bool) -> list[Metrics]:
        """What each artifact has done since the last call."""
        with self._changed:
            return self._ledger.take_metrics(self.name, summaries=summaries)

    def await_worker(
        self, besides: Running | None = None, failure: ModelError | None = None
    ) -> Running:
        deadline = time.monotonic() + WAIT_FOR_A_WORKER_SECONDS
        with self._changed:
            while True:
                for running in (self.active, self.standby):
                    if running and running is not besides and not running.worker.death():
                        return running
                if failure and not isinstance(failure, CrashedError):
                    raise failure
                self._trouble()
                if self.outage or not self._changed.wait(deadline - time.monotonic()):
                    raise NotServingError(f"{self.name} is not loaded. {self.outage or ''}".strip())

    def _count(self, running: Running, milliseconds: float, outcome: Answer | ModelError) -> None:
        answer = outcome if isinstance(outcome, Answer) else None
        with self._changed:
            self._ledger.add(running, milliseconds, answer)
            if running is not self.active:
                return
            self._health.requests += 1
            if answer:
                self._health.latency[bucket_of(answer.model_ms)] += 1
            elif not isinstance(outcome, CrashedError):  # The keeper counts those.
                self._health.errors += 1
                self._health.last_trouble = str(outcome)
