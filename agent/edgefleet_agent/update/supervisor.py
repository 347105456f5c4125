"""Keeps one model answering: loads it at start, replaces dead workers, judges, and reverts.

Nothing here needs the network or the clock.
"""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from edgefleet_agent.core import Core
from edgefleet_agent.decisions import lifecycle
from edgefleet_agent.decisions.health import find_fault, too_large, trial_is_over
from edgefleet_agent.decisions.lifecycle import Event, ModelState, Phase
from edgefleet_agent.decisions.retries import Retries
from edgefleet_agent.serving.tally import LATER_WINDOW_SECONDS
from edgefleet_agent.serving.worker import Running
from edgefleet_agent.update.prover import ACCELERATOR_SECONDS
from edgefleet_agent.update.spares import SpareWorkers
from edgefleet_agent.update.switch import room_to_go_back
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.errors import RejectedError, TamperedError
from edgefleet_ota.messages import Installed, Problem

CRASHES_BEFORE_THE_CPU = 2
LOAD_AGAIN_SECONDS = 30  # At the longest, while nothing serves.
SHORTAGE_SECONDS = 10  # Requests wait through a shorter one.


class NothingEarlierError(EdgefleetError):
    code = "nothing_earlier"


class ModelSupervisor:
    def __init__(self, core: Core, name: str) -> None:
        self._core, self._name, self._station = core, name, core.station(name)
        self._working = threading.RLock()
        self._mourned: Running | None = None  # The last dead worker that was counted.
        self._loads, self._reverts = Retries(), Retries()
        self._spares = SpareWorkers(core, name)
        self._short_since: float | None = None
        self._stuck: object = None  # What the failed reverts were about.
        self.has_begun = threading.Event()

    @property
    def _model(self) -> ModelState:
        return self._core.journal.state.models[self._name]

    def run_once(self) -> None:
        with self._working:
            self._station.stop_retired()
            if self._model.current:
                self._mourn()
                self._judge()
                self._revive()
                self._spares.run_once()
        self.has_begun.set()

    def revert(self, problem: Problem) -> Installed:
        """Go back to the newest fallback that works. If both fit, none waits for that."""
        with self._working, ExitStack() as room:
            model, name = self._model, self._name
            if not model.current or not model.fallbacks:
                raise NothingEarlierError(f"This device holds no earlier release of {name}.")
            room.enter_context(room_to_go_back(self._core, name))
            try:
                running, _ = self._first_that_loads(model.fallbacks)
            except TamperedError:
                self._core.to_mend.add(name)
                raise
            with self._core.journal.lock:
                if self._model.held != model.held:
                    self._station.retire(running)
                    raise EdgefleetError(f"{name} changed meanwhile. Look again before you repeat.")
                self._change(lambda now: lifecycle.reverted(now, running.installed, problem))
                self._station.limits = self._model.limits
                self._station.place(running)
        message = f"Rolled back to {running.installed.version}. {problem.message}"
        self._core.tell("rolled_back", message, name, model.current.version)
        return running.installed

    def _change(self, edit: Callable[[ModelState], ModelState]) -> None:
        self._core.journal.change_model(self._name, edit, even_if_unsaved=True)

    def _mourn(self) -> None:
        active = self._station.active
        if active and (cause := active.worker.death()) and self._mourned is not active:
            self._mourned = active
            self._station.note_death(active)
            self._core.tell("worker_died", cause, self._name, active.installed.version)

    def _judge(self) -> None:
        station = self._station
        with self._core.journal.lock:
            model, seen, active = self._model, station.health(), station.active
            if station.standby and station.standby.installed not in model.fallbacks:
                station.release_standby()  # It was withdrawn.
        station.limits, station.on_trial, now = model.limits, model.untried, time.monotonic()
        if model.current and model.current.version in model.withdrawn:
            self._leave(Problem("withdrawn", "It was withdrawn."))
        elif active is None:
            return
        elif active.installed != model.current:  # A fallback covers for it.
            self._mend_or_leave(model)
        elif fault := find_fault(seen, model.limits, on_trial=model.untried) or self._bloat(active):
            self._leave(fault)
        elif model.untried and trial_is_over(seen, model.limits, now):
            self._commit(active.installed)
        elif now > station.standby_needed_until and (
            not model.untried or now - seen.since > model.limits.trial_seconds
        ):
            station.release_standby()  # A device does not hold two models for ever.
        if not model.untried and now - seen.since > LATER_WINDOW_SECONDS:
            station.forget_health()

    def _mend_or_leave(self, model: ModelState) -> None:
        if model.repair_failure:
            self._leave(model.repair_failure)
            return
        with self._core.journal.lock:
            if (active := self._station.active) and active.installed != self._model.current:
                self._ask_for_repair()

    def _bloat(self, active: Running) -> Problem | None:
        """Against the whole budget, because one model's leak is no fault of the others."""
        return too_large(active.worker.memory_bytes(), self._core.memory_bytes, self._model.limits)

    def _commit(self, installed: Installed) -> None:
        with self._core.journal.lock:
            if self._model.current != installed:
                return
            self._change(lifecycle.committed)
            self._station.release_standby()
            self._station.forget_health()
        self._core.tell("committed", "It passed its trial.", self._name, installed.version)

    def _leave(self, problem: Problem) -> None:
        model, active = self._model, self._station.active
        assert model.current
        if self._stuck != (situation := (model.held, problem.code, model.order.attempt)):
            self._stuck, self._reverts = situation, Retries()
        if not self._reverts.are_due:
            return
        try:
            self.revert(problem)
        except EdgefleetError as error:
            self._core.check_running()
            if not self._reverts.failures:
                message = f"{problem.message} It stays, because: {error}"
                self._core.tell("cannot_roll_back", message, self._name, model.current.version)
                self._change(
                    lambda now: lifecycle.condemned(now, problem) if now.held == model.held else now
                )
            self._reverts.put_off()
            if problem.code == "too_much_memory" and active:
                active.worker.stop()  # With nowhere to go back to, a new worker mends a leak.
        else:
            self._stuck = None

    def _revive(self) -> None:
        station, dead = self._station, self._station.active
        if dead and not dead.worker.death():
            self._loads, self._short_since = Retries(), None
            return
        if station.is_vacated or not self._loads.are_due:
            return
        try:
            running, troubles = self._first_that_loads(self._model.held)
        except (RejectedError, TamperedError) as error:
            with self._core.journal.lock:
                if station.active is dead:  # Or else the installer has mended it meanwhile.
                    station.give_up(str(error))
                    self._ask_for_repair([] if self._loads.failures else [str(error)])
            self._loads.put_off(LOAD_AGAIN_SECONDS)
            return
        except OSError as error:
            self._short_since = self._short_since or time.monotonic()
            if time.monotonic() - self._short_since > SHORTAGE_SECONDS:
                with self._core.journal.lock:
                    if station.active is dead and not station.is_ready:
                        station.give_up(f"No worker can start: {error.strerror}.")
            raise
        with self._core.journal.lock:
            if station.active is not dead:
                self._station.retire(running)
                return
            station.place(running)
        self._core.wake_link.set()
        if troubles:
            self._ask_for_repair(troubles)

    def _first_that_loads(self, choices: Iterable[Installed]) -> tuple[Running, list[str]]:
        """Also what was wrong on the way. Raises the first error if none loads."""
        station, errors = self._station, list[RejectedError | TamperedError]()
        for installed in choices:
            ready = [it for it in (station.active, station.standby) if it and not it.worker.death()]
            if found := next((it for it in ready if it.installed == installed), None):
                return found, list(map(str, errors))
            again = station.active is not None and station.active.installed == installed
            seconds = 0 if again and self._keeps_crashing() else ACCELERATOR_SECONDS
            try:
                with station.loading():
                    running, intact = self._core.prover.reload(
                        self._name, installed, self._core.check_running, seconds
                    )
            except (RejectedError, TamperedError) as error:
                errors.append(error)
            else:
                notes = [running.compromise, None if intact else "Its known answers are damaged."]
                return running, [*map(str, errors), *filter(None, notes)]
        raise errors[0]

    def _ask_for_repair(self, troubles: Iterable[str] = ()) -> None:
        """Asked again for as long as it is needed, because any new order calls a repair off."""

        def needed(model: ModelState) -> ModelState:
            resting = model.phase in (Phase.STEADY, Phase.TRIAL)
            return lifecycle.step(model, Event.NEEDED) if resting else model

        if (current := self._model.current) and (message := " ".join(troubles)):
            self._core.tell("fallback", message, self._name, current.version)
        on_the_cpu = (active := self._station.active) and active.compromise
        # A repair would only put it back on the accelerator that kills it.
        if not (on_the_cpu and self._keeps_crashing()):
            self._change(needed)

    def _keeps_crashing(self) -> bool:
        return self._station.health().crashes >= CRASHES_BEFORE_THE_CPU
