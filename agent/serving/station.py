"""One model's place on the device: the worker that answers, and the one kept ready behind it.

Workers change between requests, never during one, so a switch drops nothing. A request that one
release fails goes to the other, whose outcome shows whether the model or the input was at fault.
"""

import copy
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakSet

from agent.monitoring.feedback import prediction_id
from agent.monitoring.tally import Ledger, Tally
from agent.serving.blame import Failure, callers_error
from agent.serving.recent import Input, Recent
from agent.serving.shadow import Shadow
from agent.serving.wire import Answer, Payload, Request, with_predictions
from agent.serving.worker import GoneError, Running
from agent.update.health import LATER_WINDOW_SECONDS, Health
from device_targets.errors import EdgefleetError, InputError, ModelError, TooLargeError
from ota.assignment import Limits
from ota.messages import Installed
from ota.telemetry import Metrics, bucket_of

WAIT_FOR_A_WORKER_SECONDS = 30
STANDBY_SECONDS = LATER_WINDOW_SECONDS  # It stays loaded this long after it was last needed.


class NotServingError(EdgefleetError):
    code = "not_serving"


class Reply(NamedTuple):
    id: str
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
        self.on_trial = False
        self.is_vacated = False  # On purpose, so the keeper loads nothing.
        self.can_load_standby = False  # The keeper will, if a request needs one.
        self.standby_needed_until = 0.0
        self.recent = Recent()
        self._health = Health(time.monotonic())
        self._trouble = trouble
        self._changed = threading.Condition()
        self._ledger = Ledger()
        self._in_use: Counter[Running] = Counter()  # By requests whose outcome is still open.
        self._deaths_settled: WeakSet[Running] = WeakSet()

    @property
    def workers(self) -> list[Running]:
        shadow = self.shadow
        return [it for it in (self.active, self.standby, shadow.running if shadow else None) if it]

    @property
    def is_ready(self) -> bool:
        return bool(self._alive())

    def ask(self, request: Request, data: Payload, camera: str = "") -> Reply:
        shadow = shadow if (shadow := self.shadow) and shadow.wants_input else None
        asked = with_predictions(request) if shadow else request
        used: list[Running] = []
        try:
            reply = self._ask(asked, data, camera, used)
        finally:
            with self._changed:
                self._in_use -= Counter(used)
            for running in used:
                self.note_death(running)
        self.recent.add(Input(reply.id, request, data))
        if shadow:
            shadow.offer(
                Input(reply.id, asked, data), reply.answer.predictions or bytes(reply.body)
            )
        return reply

    def _ask(self, request: Request, data: Payload, camera: str, used: list[Running]) -> Reply:
        failures: list[Failure] = []
        while running := self._next_worker(failures):
            with self._changed:
                self._in_use[running] += 1
            used.append(running)
            start = time.perf_counter()
            try:
                answer, body = running.worker.ask(request, data, self.limits.request_seconds)
            except GoneError:
                continue
            except (InputError, ModelError) as error:
                failures.append(Failure(running, error))
            else:
                self._count_answer(running, (time.perf_counter() - start) * 1000, answer, camera)
                self._count_failures(failures)
                identity = prediction_id(running.installed, answer.signals.best)
                return Reply(identity, running.installed, answer, body)
        first, last = failures[0], failures[-1]
        if isinstance(last.error, InputError) and last.running.installed != first.running.installed:
            failures.pop()  # The other release takes other requests, so it has no opinion.
        if theirs := callers_error(request, failures):
            with self._changed:
                self._deaths_settled.update(it.running for it in failures if it.is_a_crash)
            raise theirs
        self._count_failures(failures)
        raise failures[-1].error

    def _next_worker(self, failures: Sequence[Failure]) -> Running | None:
        """After a failure, one of the other release. After a crash, failing that, any."""
        if not failures:
            return self.await_worker()
        first, last = failures[0], failures[-1]
        if last.running.installed != first.running.installed or last.running.worker.killed_by_input:
            return None
        if isinstance(last.error, InputError) and (
            isinstance(last.error, TooLargeError) or not self.on_trial or self.limits.may_refuse
        ):
            return None
        any_release = len(failures) == 1 and last.is_a_crash
        deadline = time.monotonic() + WAIT_FOR_A_WORKER_SECONDS
        with self._changed:
            if not any_release:
                self.standby_needed_until = time.monotonic() + STANDBY_SECONDS
            while True:
                others = [it for it in self._alive() if it.installed != first.running.installed]
                if found := others or (self._alive() if any_release else []):
                    return found[0]
                self._trouble()
                coming = not self.outage and (any_release or self.can_load_standby)
                if not coming or not self._changed.wait(deadline - time.monotonic()):
                    return None

    def _alive(self) -> list[Running]:
        return [it for it in (self.active, self.standby) if it and not it.worker.death()]

    def keep_ready(self, standby: Running | None) -> None:
        """The keeper's answer to a request that needs a standby. None if there can be none."""
        with self._changed:
            dead, self.standby = self.standby, standby
            self.can_load_standby = standby is not None
            self._changed.notify_all()
        if dead:
            dead.worker.stop()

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

    @contextmanager
    def vacated(self) -> Iterator[None]:
        """Stops its workers to make room. Requests wait for the next that is placed."""
        with self._changed:
            leaving = [it for it in (self.active, self.standby) if it]
            self.active, self.standby, self.is_vacated = None, None, True
        try:
            for running in leaving:
                running.worker.stop()
            yield
        finally:
            self.is_vacated = False
            self._trouble()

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

    def note_death(self, running: Running) -> None:
        """Counts a dead worker once, when no open request could show an input to be the cause."""
        if not (cause := running.worker.death()):
            return
        with self._changed:
            if self._in_use[running] or running in self._deaths_settled:
                return
            self._deaths_settled.add(running)
            if self._is_current(running) and not running.worker.killed_by_input:
                self._health.crashes += 1
                self._health.last_trouble = cause
        self._trouble()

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

    def await_worker(self) -> Running:
        deadline = time.monotonic() + WAIT_FOR_A_WORKER_SECONDS
        with self._changed:
            while True:
                for running in (self.active, self.standby):
                    if running and not running.worker.death():
                        return running
                self._trouble()
                if self.outage or not self._changed.wait(deadline - time.monotonic()):
                    raise NotServingError(f"{self.name} is not loaded. {self.outage or ''}".strip())

    def _is_current(self, running: Running) -> bool:
        return self.active is not None and running.installed == self.active.installed

    def _count_answer(self, running: Running, taken_ms: float, answer: Answer, camera: str) -> None:
        with self._changed:
            self._ledger.add(running, taken_ms, answer, camera)
            if self._is_current(running):
                self._health.requests += 1
                self._health.latency[bucket_of(answer.model_ms)] += 1

    def _count_failures(self, failures: Sequence[Failure]) -> None:
        for failure in failures:
            with self._changed:
                self._ledger.add(failure.running, 0, None)
                if self._is_current(failure.running):
                    self._health.requests += 1
                    if not failure.is_a_crash:  # `note_death` counts those.
                        self._health.errors += 1
                        self._health.last_trouble = failure.summary
            self._trouble()
