"""One model's place on the device: the worker that answers, and the one kept ready behind it.

Workers change between requests, never during one, so a switch drops nothing.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from agent.serving.worker import CrashedError, GoneError, Worker
from agent.update.health import Health
from device_targets.errors import EdgefleetError, ModelError
from ota.assignment import Limits
from ota.messages import Installed
from ota.telemetry import Metrics, bucket_of

WAIT_FOR_A_WORKER_SECONDS = 30


class NotServingError(EdgefleetError):
    code = "not_serving"


@dataclass(frozen=True, eq=False)
class Running:
    installed: Installed
    worker: Worker
    compromise: str | None = None  # Why it is not on its target's own processor.


@dataclass
class _Tally:
    since: float = field(default_factory=time.monotonic)
    requests: int = 0
    errors: int = 0
    latency: Counter[int] = field(default_factory=Counter)


class Station:
    def __init__(self, name: str, trouble: Callable[[], None]) -> None:
        self.name = name
        self.active: Running | None = None
        self.standby: Running | None = None
        self.outage: str | None = None  # Why nothing can be loaded. Requests then do not wait.
        self.limits = Limits()
        self._health = Health(time.monotonic())
        self._trouble = trouble
        self._changed = threading.Condition()
        self._tallies: dict[Running, _Tally] = {}

    def predict(self, data: bytes) -> tuple[Installed, bytes]:
        """If the model is at fault the standby answers, or after a crash the next worker."""
        failure: ModelError | None = None
        failed: Running | None = None
        while True:
            running = self._await_worker(besides=failed, failure=failure)
            start = time.perf_counter()
            try:
                predictions, inside = running.worker.predict(data, self.limits.request_seconds)
            except GoneError:
                continue
            except ModelError as error:
                self._count(running, error=error)
                self._trouble()
                if failure:
                    raise
                failure, failed = error, running
            else:
                self._count(running, (time.perf_counter() - start) * 1000, inside)
                return running.installed, predictions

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
        if self.active:
            self.active.worker.stop()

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

    def take_metrics(self) -> list[Metrics]:
        """What each artifact has done since the last call."""
        with self._changed:
            tallies, self._tallies = self._tallies, {}
        return [_metrics(self.name, running, tally) for running, tally in tallies.items()]

    def _await_worker(self, besides: Running | None, failure: ModelError | None) -> Running:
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

    def _count(
        self, running: Running, total: float = 0, inside: float = 0, error: Exception | None = None
    ) -> None:
        with self._changed:
            tally = self._tallies.get(running) or self._tallies.setdefault(running, _Tally())
            tally.requests += 1
            tally.errors += error is not None
            if error is None:
                tally.latency[bucket_of(total)] += 1
            if running is not self.active:
                return
            self._health.requests += 1
            if error is None:
                self._health.latency[bucket_of(inside)] += 1
            elif not isinstance(error, CrashedError):  # The keeper counts those.
                self._health.errors += 1
                self._health.last_trouble = str(error)


def _metrics(name: str, running: Running, tally: _Tally) -> Metrics:
    execution = running.worker.loaded.execution
    return Metrics(
        model=name,
        version=running.installed.version,
        target=running.installed.target,
        runtime=execution.runtime,
        processor=execution.processor,
        seconds=round(time.monotonic() - tally.since, 1),
        requests=tally.requests,
        errors=tally.errors,
        latency=dict(tally.latency),
        memory_bytes=running.worker.memory_bytes(),
    )
