"""Answers each model's requests with its workers, and counts what happens.

Workers change between requests, never during one, so a switch drops nothing. A request that one
release fails before its first result goes to the other, whose outcome shows whether the model or
the input was at fault.
"""

import copy
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from weakref import WeakSet

from edgefleet_agent.decisions.health import Health
from edgefleet_agent.decisions.lifecycle import ModelState
from edgefleet_agent.serving.call import (
    AbandonedError,
    Call,
    NotServingError,
    Reply,
    Served,
    UnknownModelError,
    outcome_of,
)
from edgefleet_agent.serving.fallback import Failure, callers_error
from edgefleet_agent.serving.pool import WorkerPool
from edgefleet_agent.serving.shadow import RecentInput, RecentInputs, Shadow
from edgefleet_agent.serving.tally import Tallies, Tally
from edgefleet_agent.serving.wire import (
    Answer,
    Infer,
    Payload,
    Question,
    Request,
    for_comparing,
    with_predictions,
)
from edgefleet_agent.serving.worker import (
    NOBODY,
    Caller,
    FailedError,
    KilledWhileReadingError,
    ModelInstance,
    WorkerGoneError,
)
from edgefleet_agent.shortage import is_shortage
from edgefleet_agent.state.journal import Journal
from edgefleet_common.errors import InputError, ModelError, TooLargeError
from edgefleet_ota.messages import Installed
from edgefleet_ota.telemetry import Metrics, Outcome, bucket_of
from edgefleet_targets.tasks import Tuning, combined


class Dispatcher(WorkerPool):
    """One model's dispatcher."""

    def __init__(
        self,
        name: str,
        wake_supervisor: Callable[[], None],
        recorded: Callable[[], Installed | None],
        tuning: Callable[[], Tuning | None] = lambda: None,
        on_served: Callable[[Served], None] = lambda served: None,
    ) -> None:
        """`recorded` gives the release that should serve, for when no worker is loaded."""
        super().__init__(name, wake_supervisor)
        self.shadow: Shadow | None = None
        self.candidate: ModelInstance | None = None  # While the installer compares it.
        self.on_trial = False
        self.slowed_until = 0.0  # By a timing, whose work shares the processor.
        self.recent = RecentInputs()
        self._recorded, self._tuning, self._on_served = recorded, tuning, on_served
        self._health = Health(time.monotonic())
        self._tallies = Tallies()
        self._in_use: Counter[ModelInstance] = Counter()  # By requests whose outcome is still open.
        self._deaths_counted: WeakSet[ModelInstance] = WeakSet()

    @property
    def workers(self) -> list[ModelInstance]:
        shadow = self.shadow
        return [*super().workers, *([shadow.running] if shadow else [])]

    def ask(self, request: Request, data: Payload, camera: str = "") -> Reply:
        with self.counting(call := Call(camera)):
            return self.answer(call, request, data)

    @contextmanager
    def counting(self, call: Call) -> Iterator[None]:
        """Counts the call once, by how the block ends, unless the block has named its outcome."""
        try:
            yield
        except BaseException as error:
            call.outcome = call.outcome or outcome_of(error)
            raise
        finally:
            with self._changed:
                serving = self.active.installed if self.active else self._recorded()
                if installed := call.answered_by or serving:
                    outcome = call.outcome or Outcome.ANSWERED
                    self._tallies.add_call(installed, call, outcome, time.monotonic())

    def answer(self, call: Call, request: Request, data: Payload) -> Reply:
        """Gives the last result of one input. Call it inside `counting`."""
        shadow = shadow if (shadow := self.shadow) and shadow.wants_input else None
        asked = with_predictions(request) if shadow else request
        call.is_raw = isinstance(request, Infer)
        used: list[ModelInstance] = []
        try:
            reply = self._try_workers(call, asked, data, used)
        except (OSError, MemoryError) as error:
            if not is_shortage(error):
                raise
            raise NotServingError("The device is short of memory. Try again shortly.") from error
        finally:
            with self._changed:
                self._in_use -= Counter(used)
            for running in used:
                self.note_death(running)
        call.answered_by = reply.installed
        if len(used) == 1:  # An update asks these again, so none may be one that hangs a worker.
            self.recent.add(RecentInput(reply.id, for_comparing(request), data, call.camera))
        self._on_served(served := Served(self.name, call.camera, asked, data, reply))
        if shadow:
            shadow.offer(served)
        return reply

    def ask_uncounted(
        self, running: ModelInstance, request: Question, data: Payload, tuning: Tuning | None = None
    ) -> tuple[Answer, memoryview]:
        """Asks one worker a question for the agent itself, which no figure counts."""
        try:
            return self._run(self.take(running), request, data, Caller(tuning=tuning))
        finally:
            self.note_death(running)

    def _run(
        self, running: ModelInstance, request: Question, data: Payload, caller: Caller = NOBODY
    ) -> tuple[Answer, memoryview]:
        """Asks a worker that has been taken, and gives it back."""
        reply, cancelled = None, False
        caller = caller._replace(on_advance=partial(self.note_progress, running))
        try:
            return (reply := running.worker.ask(request, data, self.limits.request_seconds, caller))
        except FailedError as error:
            if not error.still_works:
                self.failing = running
            raise
        except AbandonedError:
            cancelled = True
            raise
        finally:
            self.give_back(running, answered=reply is not None, cancelled=cancelled)

    def _caller(self, call: Call, running: ModelInstance, *, is_retry: bool) -> Caller:
        """Connects a call to a worker.

        A second try goes on without its caller, or a bad input would count against the model.
        """

        def pass_on(answer: Answer, body: memoryview) -> None:
            nonlocal is_retry
            self.note_progress(running)
            if call.on_result and not call.is_gone:
                call.streamed, call.answered_by = time.monotonic(), running.installed
                call.on_result(Reply.of(running.installed, answer, body))
            is_retry = False  # This result shows that the input was sound.

        on_result = pass_on if call.on_result else None
        tuning = combined(self._tuning(), call.tuning)
        return Caller(call.session, on_result, lambda: call.is_gone and not is_retry, tuning)

    def _try_workers(
        self, call: Call, request: Request, data: Payload, used: list[ModelInstance]
    ) -> Reply:
        failures: list[Failure] = []
        while running := self._next_worker(call, failures):
            call.taken = call.taken or time.monotonic()
            with self._changed:
                self._in_use[running] += 1
            used.append(running)
            caller = self._caller(call, running, is_retry=bool(failures))
            try:
                answer, body = self._run(running, request, data, caller)
            except WorkerGoneError as error:
                if call.streamed:
                    raise NotServingError(f"{self.name} was stopped during its answer.") from error
            except (InputError, ModelError) as error:
                # Once may be the out-of-memory killer at work for another program.
                if not (isinstance(error, KilledWhileReadingError) and len(used) == 1):
                    failures.append(Failure(running, error))
            else:
                self._count_answer(running, answer, call.camera)
                self._count_failures(failures)
                return Reply.of(running.installed, answer, body)
        first, last = failures[0], failures[-1]
        if isinstance(last.error, InputError) and last.running.installed != first.running.installed:
            failures.pop()  # The other release takes other requests, so it has no opinion.
        if theirs := callers_error(request, failures):
            with self._changed:
                self._deaths_counted.update(it.running for it in failures if it.is_a_crash)
            raise theirs
        # A refusal counts against a release only where another has answered.
        self._count_failures([it for it in failures if not isinstance(it.error, InputError)])
        if len(failures) == 1 and first.is_a_death:  # It had no second try.
            raise NotServingError(f"{self.name} is not loaded. {first.error}") from first.error
        raise failures[-1].error

    def _next_worker(self, call: Call, failures: Sequence[Failure]) -> ModelInstance | None:
        """Borrows a worker: after a failure, of the other release, or after a crash any.

        A hang is not tried again on its release, as it would cost as long again.
        Once the caller has had a result, no other worker may take over.
        """
        if not failures:
            return self.take_next(call)
        if call.streamed:
            return None
        first, last = failures[0], failures[-1]
        if last.running.installed != first.running.installed or last.running.worker.killed_by_input:
            return None
        if isinstance(last.error, InputError) and (
            isinstance(last.error, TooLargeError) or not self.on_trial or self.limits.may_refuse
        ):
            return None
        or_any = len(failures) == 1 and last.is_a_death
        return self.take_other(call, first.running.installed, or_any=or_any)

    def place(self, running: ModelInstance, *, keep_standby: bool = False) -> None:
        """Makes `running` the one that answers. Health restarts only with another artifact."""
        with self._changed:
            before = [it.installed for it in (self.active, self.standby) if it]
            if not self._is_current(running):
                self._health = Health(time.monotonic())
            super().place(running, keep_standby=keep_standby)
            self._tallies.keep_only({running.installed, *before})

    def empty(self) -> None:
        """Retires every worker of a model that was removed, and forgets its inputs."""
        with self._changed:
            before = self.active, self.standby
            self.active, self.standby, self.recent = None, None, RecentInputs()
            self.outage = "It was removed." if self._queue else None
            self.retire(*before)

    def health(self) -> Health:
        with self._changed:
            return Health(**{**vars(self._health), "latency": self._health.latency.copy()})

    def note_death(self, running: ModelInstance) -> None:
        """Counts a dead worker once, when no open request could show an input to be the cause."""
        if not (cause := running.worker.death()):
            return
        with self._changed:
            if self._in_use[running] or running in self._deaths_counted:
                return
            self._deaths_counted.add(running)
            if self._is_current(running) and not running.worker.killed_by_input:
                self._health.crashes += 1
                self._health.last_trouble = cause
        self._wake_supervisor()

    def forget_health(self) -> None:
        with self._changed:
            self._health = Health(time.monotonic())

    def totals(self) -> dict[Installed, Tally]:
        with self._changed:
            return copy.deepcopy(dict(self._tallies.totals))

    def take_metrics(self, *, summaries: bool) -> list[Metrics]:
        """What each artifact has done since the last call."""
        with self._changed:
            return self._tallies.take_metrics(self.name, summaries=summaries)

    def _is_current(self, running: ModelInstance) -> bool:
        return self.active is not None and running.installed == self.active.installed

    def _count_answer(self, running: ModelInstance, answer: Answer, camera: str) -> None:
        began = time.monotonic() - (answer.prepare_ms + answer.model_ms * answer.samples) / 1000
        is_fair = began > self.slowed_until
        with self._changed:
            self._tallies.add_run(running, answer, camera, fair=is_fair)
            if self._is_current(running):
                self._health.requests += 1
                if is_fair and not running.awaits:  # Or its time says nothing of the release.
                    self._health.latency[bucket_of(answer.model_ms)] += 1

    def _count_failures(self, failures: Sequence[Failure]) -> None:
        for failure in failures:
            with self._changed:
                self._tallies.add_run(failure.running, None)
                if self._is_current(failure.running):
                    self._health.requests += 1
                    if not failure.is_a_crash:  # `note_death` counts those.
                        self._health.errors += 1
                        self._health.last_trouble = failure.summary
            self._wake_supervisor()


class Dispatchers:
    """The dispatchers of all models on the device, by name."""

    def __init__(
        self,
        journal: Journal,
        wake_supervisors: Callable[[], None],
        tuning_of: Callable[[str], Tuning | None],
        on_served: Callable[[Served], None],
    ) -> None:
        """`on_served` is called before each reply, so it must be quick and raise nothing."""
        self._journal, self._tuning_of, self._on_served = journal, tuning_of, on_served
        self._adding = threading.Lock()
        self.wake_supervisors = wake_supervisors
        self.all: Mapping[str, Dispatcher] = {}  # Replaced, never changed, so readers need no lock.

    @property
    def records(self) -> Mapping[str, ModelState]:
        """What the journal says of each model."""
        return self._journal.state.models

    def get(self, name: str) -> Dispatcher:
        """A model's dispatcher, which is made on first use."""
        with self._adding:
            if name not in self.all:
                recorded, tuning = partial(self._current, name), partial(self._tuning_of, name)
                dispatcher = Dispatcher(
                    name, self.wake_supervisors, recorded, tuning, self._on_served
                )
                self.all = {**self.all, name: dispatcher}
            return self.all[name]

    def serving(self, name: str) -> Dispatcher:
        """The dispatcher of a model that is installed."""
        if self._current(name) is None:
            raise UnknownModelError(f"This device has no model {name[:64]!r}. See /v1/models.")
        return self.all.get(name) or self.get(name)

    def memory_bytes(self) -> int:
        """What all workers use together."""
        workers = {it for each in self.all.values() for it in (*each.workers, each.candidate) if it}
        return sum(it.worker.memory_bytes() for it in workers)

    def _current(self, name: str) -> Installed | None:
        model = self.records.get(name)
        return model.current if model else None
