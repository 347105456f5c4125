"""Keeps one model answering: loads it at start, replaces dead workers, commits, and rolls back.

Nothing here needs the network or the date.
"""

import threading
import time
from collections.abc import Iterable

from edgefleet_agent.decisions import health, lifecycle
from edgefleet_agent.decisions.health import Action, Observation, RollBack
from edgefleet_agent.decisions.retries import Retries
from edgefleet_agent.serving.worker import ModelInstance
from edgefleet_agent.shortage import TOO_MUCH_MEMORY
from edgefleet_agent.threads import InterruptedWorkError, StopFlag
from edgefleet_agent.update.controller import ModelController
from edgefleet_agent.update.prover import ACCELERATOR_SECONDS, Prover
from edgefleet_agent.update.spares import SpareWorkers
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.errors import RejectedError, TamperedError
from edgefleet_ota.messages import Installed, Problem

LOAD_AGAIN_SECONDS = 30  # At the longest, while nothing serves.
SHORTAGE_SECONDS = 10  # Requests wait through a shorter one.


class NothingEarlierError(EdgefleetError):
    code = "nothing_earlier"


class ModelSupervisor:
    def __init__(self, model: ModelController, prover: Prover, stopping: StopFlag) -> None:
        self._model, self._dispatcher = model, model.dispatcher
        self._prover, self._stopping = prover, stopping
        self._spares = SpareWorkers(model, prover, stopping)
        self._working = threading.RLock()  # A local command may ask for a rollback at any time.
        self._last_dead: ModelInstance | None = None
        self._loads, self._rollbacks = Retries(LOAD_AGAIN_SECONDS), Retries()
        self._short_since: float | None = None
        self.has_run = threading.Event()

    def run_once(self) -> None:
        with self._working:
            self._dispatcher.stop_retired()
            if self._model.state.current:
                self._record_worker_death()
                self._check_health()
                self._start_worker_if_needed()
                self._spares.run_once()
            else:
                self._model.unload_if_removed()
        self.has_run.set()

    def try_again_now(self) -> None:
        self._loads.reset()

    def roll_back(self, problem: Problem, *, to_earlier_version: bool = False) -> Installed:
        """Go back to the newest fallback that loads. If both fit in memory, no request waits."""
        with self._working:
            state, name = self._model.state, self._model.name
            fallbacks = state.earlier if to_earlier_version else state.fallbacks
            if not state.current or not fallbacks:
                raise NothingEarlierError(f"This device holds no earlier release of {name}.")
            with self._prover.room_for_rollback(self._dispatcher, state.limits):
                try:
                    old, _ = self._first_that_loads(fallbacks)
                except TamperedError:
                    self._model.has_damaged_fallback = True
                    raise
                self._model.roll_back(state, old, problem)
        if old.installed.version == state.current.version:
            code, message = "fallback", f"Went back to {old.installed.target}."
        else:
            code, message = "rolled_back", f"Rolled back to {old.installed.version}."
        self._model.report(code, f"{message} {problem.message}", state.current.version)
        return old.installed

    def _record_worker_death(self) -> None:
        active = self._dispatcher.active
        if active and (cause := active.worker.death()) and self._last_dead is not active:
            self._last_dead = active
            self._dispatcher.note_death(active)
            self._model.report("worker_died", cause, active.installed.version)

    def _check_health(self) -> None:
        state, counts, active = self._model.sync_dispatcher()
        if state.current is None:
            raise InterruptedWorkError("The model was removed.")
        seen = Observation(
            now=time.monotonic(),
            health=counts,
            active=active.installed if active else None,
            memory_bytes=active.worker.memory_bytes() if active else 0,
            memory_budget=self._prover.memory_budget,
            standby_needed_until=self._dispatcher.standby_needed_until,
        )
        match health.judge(state, seen):
            case RollBack(problem) if not self._spares.blames_threads(problem):
                self._try_to_roll_back(problem)
            case Action.REPAIR:
                self._model.repair_if_on_fallback()
            case Action.COMMIT if active:
                self._model.commit(active.installed)
            case Action.RELEASE_STANDBY:
                self._dispatcher.release_standby()
        if health.is_window_over(state, seen):
            self._dispatcher.forget_health()

    def _try_to_roll_back(self, problem: Problem) -> None:
        state, active = self._model.state, self._dispatcher.active
        assert state.current
        subject = (state.held, problem.code, state.order.attempt)
        if not self._rollbacks.is_due(time.monotonic(), subject):
            return
        try:
            self.roll_back(problem)
        except EdgefleetError as error:
            self._stopping.check()
            if not self._rollbacks.has_failed(subject):
                message = f"{problem.message} It is kept, because the rollback failed: {error}"
                self._model.report("cannot_roll_back", message, state.current.version)
                self._model.change(
                    lambda it: (
                        lifecycle.rollback_failed(it, problem) if it.held == state.held else it
                    ),
                    even_if_unsaved=True,
                )
            self._rollbacks.add_failure(time.monotonic(), subject)
            if problem.code == TOO_MUCH_MEMORY and active:
                active.worker.stop()  # With nowhere to go back to, a new worker ends a leak.
        else:
            self._rollbacks.reset()

    def _start_worker_if_needed(self) -> None:
        old = self._dispatcher.active
        if old and not old.worker.death():
            self._loads.reset()
            self._short_since = None
            return
        if self._dispatcher.is_unloaded or not self._loads.is_due(time.monotonic()):
            return
        try:
            new, faults = self._first_that_loads(self._model.state.held)
        except (RejectedError, TamperedError) as error:
            self._model.nothing_loads(old, str(error), report=not self._loads.has_failed())
            self._loads.add_failure(time.monotonic())
            return
        except OSError as error:
            self._short_since = self._short_since or time.monotonic()
            if time.monotonic() - self._short_since > SHORTAGE_SECONDS:
                self._model.nothing_starts(old, f"No worker can start: {error.strerror}.")
            raise
        if self._model.replace_worker(old, new) and faults:
            self._model.request_repair(faults)

    def _first_that_loads(self, choices: Iterable[Installed]) -> tuple[ModelInstance, list[str]]:
        """A worker, and the faults found on the way. Raises the first error if none loads."""
        dispatcher, errors = self._dispatcher, list[RejectedError | TamperedError]()
        for installed in choices:
            ready = [
                it for it in (dispatcher.active, dispatcher.standby) if it and not it.worker.death()
            ]
            if found := next((it for it in ready if it.installed == installed), None):
                return found, list(map(str, errors))
            again = dispatcher.active is not None and dispatcher.active.installed == installed
            seconds = 0 if again and dispatcher.health().keeps_crashing else ACCELERATOR_SECONDS
            try:
                with dispatcher.loading():
                    running, intact = self._prover.reload(
                        dispatcher.name, installed, self._stopping.check, seconds
                    )
            except (RejectedError, TamperedError) as error:
                errors.append(error)
            else:
                notes = [
                    None if running.awaits else running.fallback_reason,
                    None if intact else "Its known answers are damaged.",
                ]
                return running, [*map(str, errors), *filter(None, notes)]
        raise errors[0] if errors else InterruptedWorkError("The model was removed.")
