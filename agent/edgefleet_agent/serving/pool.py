"""One model's workers, which are lent to one request at a time.

A worker takes one request at a time, or one for each of its lanes, in order of arrival. When it is
late with one, those behind go to the standby, or to a new worker that the supervisor loads. A
worker that is no longer wanted is only retired here, and finishes its request. So no change of
workers waits for a request.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from edgefleet_agent.decisions.health import LATER_WINDOW_SECONDS
from edgefleet_agent.serving.call import AbandonedError, Call, NotServingError
from edgefleet_agent.serving.fallback import may_stand_in
from edgefleet_agent.serving.worker import ModelInstance, WorkerGoneError
from edgefleet_ota.assignment import Limits
from edgefleet_ota.messages import Installed

WAIT_FOR_A_WORKER_SECONDS = 30
STANDBY_SECONDS = LATER_WINDOW_SECONDS  # It stays loaded this long after it was last needed.
LATE_SECONDS, LATE_FACTOR = 1.0, 10  # A worker is late past both: that many times its usual time.
STUCK_FACTOR = 5  # Times late. It then no longer counts as ready.
MOST_RETIRED = 2  # With that many still at their requests, a late worker waits to be replaced.
POLL_SECONDS = 0.1  # A waiting request looks this often for a late worker, and for its caller.


class WorkerPool:
    def __init__(self, name: str, wake_supervisor: Callable[[], None]) -> None:
        self.name = name
        self.active: ModelInstance | None = None
        self.standby: ModelInstance | None = None
        self.outage: str | None = None  # Why nothing can be loaded. Requests then do not wait.
        self.limits = Limits()
        self.is_unloaded = False  # On purpose, so the supervisor loads nothing.
        self.loading_since: float | None = None
        self.can_load_standby = False  # The supervisor will, if a request needs one.
        self.standby_needed_until = 0.0
        self.failing: ModelInstance | None = None  # It has just failed its known input.
        self.usual_seconds = 0.0  # For one request.
        self.used_at = time.monotonic()  # When a worker was last placed or given back.
        self.probed_at = self.used_at
        self._wake_supervisor = wake_supervisor
        self._changed = threading.Condition()
        self._retired: list[ModelInstance] = []
        self._busy: dict[ModelInstance, float] = {}  # Since when, or since its last progress.
        self._lent: Counter[ModelInstance] = Counter()  # Lanes.
        self._calls: dict[ModelInstance, Call | None] = {}  # What each busy worker works for.
        self._queue: deque[Call] = deque()
        self._awaited: Counter[ModelInstance] = Counter()  # By those who go before the queue.

    @property
    def workers(self) -> list[ModelInstance]:
        return [it for it in (self.active, self.standby, *self._retired) if it]

    @property
    def is_ready(self) -> bool:
        """Whether a request that came now would reach a worker that answers."""
        return any(
            it is not self.failing and not self.is_late(it, STUCK_FACTOR) for it in self._serving()
        )

    @property
    def is_slow_to_load(self) -> bool:
        """Whether requests are failing because a worker is still loading."""
        since = self.loading_since
        is_slow = since is not None and time.monotonic() - since > WAIT_FOR_A_WORKER_SECONDS
        return is_slow and not self._serving()

    @property
    def late_seconds(self) -> float:
        return max(LATE_SECONDS, LATE_FACTOR * self.usual_seconds)

    def is_busy(self, running: ModelInstance) -> bool:
        return running in self._busy

    def is_late(self, running: ModelInstance, factor: float = 1) -> bool:
        since = self._busy.get(running)
        return since is not None and time.monotonic() - since > factor * self.late_seconds

    def to_replace(self) -> ModelInstance | None:
        """The active worker, if it holds requests up or is stuck, and no other can take them."""
        with self._changed:
            first = self._queue[0] if self._queue else None
            factor, serving = 1 if first else STUCK_FACTOR, self._serving(first)
            held_up = self.active in serving and all(self.is_late(it, factor) for it in serving)
            return self.active if held_up and len(self._retired) < MOST_RETIRED else None

    def take_next(self, call: Call) -> ModelInstance:
        """Lends the best worker when the call is first in the queue. Give it back afterwards."""
        with self._changed:
            self._queue.append(call)
            try:
                while not call.is_gone:
                    serving = self._serving(call)
                    if self._queue[0] is call and (running := self._first_free(serving)):
                        return self._take(running, call)
                    if self._queue[0] is call and all(map(self.is_late, serving)):
                        self._wake_supervisor()
                    if not serving:  # An answer that must finish first is worth waiting for.
                        advanced = self._busy.values() if self.is_unloaded else ()
                        self._raise_if_unavailable(max(call.queued, self.used_at, *advanced))
                    self._changed.wait(POLL_SECONDS)
                raise AbandonedError("The caller has gone.")
            finally:
                self._queue.remove(call)
                if call.is_gone:
                    self._changed.notify_all()

    def take_other(self, call: Call, failed: Installed, *, or_any: bool) -> ModelInstance | None:
        """Lends a worker of another release for a second try. It is loaded if need be."""
        deadline = time.monotonic() + WAIT_FOR_A_WORKER_SECONDS
        with self._changed:
            if not or_any:
                self.standby_needed_until = time.monotonic() + STANDBY_SECONDS
            while (left := deadline - time.monotonic()) > 0:
                fit = [it for it in self._alive() if self._may_answer(it, call)]
                others = [it for it in fit if it.installed != failed]
                found = [it for it in (*others, *(fit if or_any else ())) if not self.is_late(it)]
                if found and self._await_free(found[0]):
                    return self._take(found[0], call)
                if not found:
                    self._wake_supervisor()
                    has_other = any(it.installed != failed for it in self._alive())
                    if self.outage or not (or_any or (self.can_load_standby and not has_other)):
                        break
                    self._changed.wait(left)
            return None

    def take(self, running: ModelInstance) -> ModelInstance:
        """Lends that worker, ahead of the queue. Raises WorkerGoneError if it stays busy."""
        deadline = time.monotonic() + max(WAIT_FOR_A_WORKER_SECONDS, self.late_seconds)
        with self._changed:
            while not self._await_free(running):
                if self.is_late(running) or time.monotonic() > deadline:
                    raise WorkerGoneError("The worker is late with a request.")
            return self._take(running, None)

    def note_progress(self, running: ModelInstance) -> None:
        """Records that a worker has streamed a result. Lateness counts from the latest."""
        with self._changed:
            self._busy[running] = time.monotonic()

    def give_back(self, running: ModelInstance, *, answered: bool, cancelled: bool) -> None:
        """Work that was cancelled when late counts as usual too.

        A program takes longer for a crowd, and a camera would otherwise cancel every frame of it.
        """
        with self._changed:
            self.used_at = time.monotonic()
            taken = self.used_at - self._busy[running]
            self._lent -= Counter([running])
            if running not in self._lent:
                del self._busy[running], self._calls[running]
            is_usual = answered or (cancelled and taken > self.late_seconds)
            if is_usual and running is self.active and not running.has_fixed_pace:
                self.usual_seconds += (min(taken, self.late_seconds) - self.usual_seconds) / 10
            if answered and running is self.failing:
                self.failing = None
            self._changed.notify_all()
        if running in self._retired:
            self._wake_supervisor()

    def await_worker(self) -> ModelInstance:
        """Waits for a live worker, without borrowing it."""
        since = time.monotonic()
        with self._changed:
            while not (alive := self._alive()):
                self._wake_supervisor()
                self._raise_if_unavailable(since)
                self._changed.wait(POLL_SECONDS)
            return alive[0]

    def place(self, running: ModelInstance, *, keep_standby: bool = False) -> None:
        """Make `running` the one that answers."""
        running.worker.promote()
        with self._changed:
            old, before = self.active, (self.active, self.standby)
            if old is None or old.installed != running.installed:
                self.standby = old if keep_standby else None
                self.usual_seconds = running.worker.loaded.usual_seconds
            self.active, self.outage, self.used_at = running, None, time.monotonic()
            self._retired = [it for it in self._retired if it is not running]
            self.retire(*before)

    def set_standby(self, standby: ModelInstance | None) -> None:
        """Sets the standby that a request has asked for. None if none can be loaded."""
        with self._changed:
            old, self.standby = self.standby, standby
            self.can_load_standby = standby is not None
            self.retire(old)

    def release_standby(self) -> None:
        with self._changed:
            old, self.standby = self.standby, None
            self.retire(old)

    def retire(self, *workers: ModelInstance | None) -> None:
        """Marks workers that are no longer needed. The supervisor stops each when it is idle."""
        with self._changed:
            leaving = [it for it in workers if it and it not in self.workers]
            self._retired = [*self._retired, *leaving]
            self._changed.notify_all()
        if leaving:
            self._wake_supervisor()

    def stop_retired(self, *, wait: bool = False) -> None:
        """Stops idle retired workers, and with `wait` busy ones too. Hold no lock meanwhile.

        Such a request has the time of one request to finish, and is then cancelled.
        """
        self._kill_an_abandoned_worker()
        for running in self._retired:
            if wait:
                self._drain(running)
            if wait or not self.is_busy(running):
                running.worker.stop()
                with self._changed:
                    self._retired = [it for it in self._retired if it is not running]

    @contextmanager
    def unloaded(self) -> Iterator[None]:
        """Stops its workers to make room. Requests wait for the next that is placed."""
        with self._changed:
            before = self.active, self.standby
            self.active, self.standby, self.is_unloaded = None, None, True
            self.retire(*before)
        try:
            self.stop_retired(wait=True)
            yield
        finally:
            self.is_unloaded = False
            self._wake_supervisor()

    @contextmanager
    def loading(self) -> Iterator[None]:
        self.loading_since = time.monotonic()
        try:
            yield
        finally:
            self.loading_since = None

    def mark_unavailable(self, reason: str) -> None:
        with self._changed:
            self.outage = reason
            self._changed.notify_all()

    def close(self) -> None:
        self.mark_unavailable("The agent is stopping.")
        for running in self.workers:
            if self.is_late(running):
                running.worker.abort()
            running.worker.stop()

    def _kill_an_abandoned_worker(self) -> None:
        """Makes room to replace a late worker, by ending a stuck one that nobody waits for."""
        if len(self._retired) >= MOST_RETIRED and self.active and self.is_late(self.active):
            for running in self._retired:
                call = self._calls.get(running)
                if self.is_late(running, STUCK_FACTOR) and (call is None or call.is_gone):
                    running.worker.abort()
                    return

    def _drain(self, running: ModelInstance) -> None:
        with self._changed:  # Waiting lets go of it.
            self._changed.wait_for(lambda: not self.is_busy(running), self.limits.request_seconds)
            while running.is_generator and (since := self._busy.get(running)):
                if time.monotonic() > since + self.limits.request_seconds:
                    return
                self._changed.wait(POLL_SECONDS)  # It advances, and its context bounds an answer.

    def _alive(self) -> list[ModelInstance]:
        return [it for it in (self.active, self.standby) if it and not it.worker.death()]

    def _serving(self, call: Call | None = None) -> list[ModelInstance]:
        """The workers that may answer, best first.

        After changes were accepted, the standby covers only for a dead worker.
        """
        fit = [it for it in self._alive() if self._may_answer(it, call)]
        return fit[: 1 if self.limits.may_refuse else 2]

    def _may_answer(self, running: ModelInstance, call: Call | None) -> bool:
        if (active := self.active) is None or running is active:
            return True
        old, new = running.worker.loaded.contract, active.worker.loaded.contract
        is_raw, version = (call.is_raw, call.version) if call else (False, None)
        return version in (None, running.installed.version) and may_stand_in(
            old, new, is_raw=is_raw, accepted=self.limits.may_refuse
        )

    def _first_free(self, serving: list[ModelInstance]) -> ModelInstance | None:
        running = next((it for it in serving if not self.is_late(it)), None)
        return (
            running
            if running and self._has_room(running) and running not in self._awaited
            else None
        )

    def _await_free(self, running: ModelInstance) -> bool:
        """Waits a moment for a worker to be free, and keeps the queue from taking it."""
        if not self._has_room(running):
            self._awaited[running] += 1
            self._changed.wait(POLL_SECONDS)
            self._awaited -= Counter([running])
        return self._has_room(running)

    def _has_room(self, running: ModelInstance) -> bool:
        return self._lent[running] < running.worker.loaded.lanes

    def _take(self, running: ModelInstance, call: Call | None) -> ModelInstance:
        self._busy.setdefault(running, time.monotonic())
        self._calls[running] = call
        self._lent[running] += 1
        if self._has_room(running):
            self._changed.notify_all()  # For the next in the queue.
        return running

    def _raise_if_unavailable(self, since: float) -> None:
        if self.outage or time.monotonic() > since + WAIT_FOR_A_WORKER_SECONDS:
            raise NotServingError(f"{self.name} is not loaded. {self.outage or ''}".strip())
