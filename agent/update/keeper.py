"""Keeps every model answering: loads it at start, replaces dead workers, judges, and reverts.

Nothing here needs the network or the clock.
"""

import threading
import time
from collections.abc import Iterable

from agent.core import Core
from agent.serving.station import Station
from agent.serving.worker import Running
from agent.update import lifecycle
from agent.update.health import LATER_WINDOW_SECONDS, find_fault, too_large, trial_is_over
from agent.update.lifecycle import Event, ModelState, Phase
from device_targets.errors import EdgefleetError
from ota.errors import RejectedError, TamperedError
from ota.messages import Installed, Problem
from ota.mqtt import retry_delay

# An engine that is not cached takes minutes to build. The CPU answers meanwhile.
ACCELERATOR_SECONDS = 20
CRASHES_BEFORE_THE_CPU = 2


class NothingEarlierError(EdgefleetError):
    code = "nothing_earlier"


class Keeper:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._working = threading.RLock()
        self._mourned: dict[str, Running] = {}  # The last dead worker that was counted.
        self._next_load: dict[str, tuple[int, float]] = {}  # Failures in a row, and when next.
        self._stuck: dict[str, tuple[object, ...]] = {}  # A revert that failed is not repeated.

    def tend(self) -> None:
        for name in self._core.journal.state.models:
            with self._working:
                if self._model(name).current:
                    station = self._core.station(name)
                    self._mourn(station)
                    self._judge(station)
                    self._revive(station)

    def revert(self, name: str, problem: Problem) -> Installed:
        """Go back to the newest fallback that works. What serves now does so until then."""
        with self._working:
            model, station = self._model(name), self._core.station(name)
            if not model.current or not model.fallbacks:
                raise NothingEarlierError(f"This device holds no earlier release of {name}.")
            running, _ = self._first_that_loads(station, model.fallbacks)
            with self._core.journal.lock:
                if self._model(name).held != model.held:
                    _discard(station, running)
                    raise EdgefleetError(f"{name} changed meanwhile. Look again before you repeat.")
                self._core.journal.change_model(
                    name,
                    lambda now: lifecycle.reverted(now, running.installed, problem),
                    regardless=True,
                )
                station.limits = self._model(name).limits
                station.place(running)
        message = f"Rolled back to {running.installed.version}. {problem.message}"
        self._core.tell("rolled_back", message, name, model.current.version)
        return running.installed

    def _model(self, name: str) -> ModelState:
        return self._core.journal.state.models[name]

    def _mourn(self, station: Station) -> None:
        active = station.active
        if (
            active
            and (cause := active.worker.death())
            and self._mourned.get(station.name) != active
        ):
            self._mourned[station.name] = active
            if not active.worker.killed_by_input:
                station.note_crash(cause)
            self._core.tell("worker_died", cause, station.name, active.installed.version)

    def _judge(self, station: Station) -> None:
        with self._core.journal.lock:
            model, seen, active = self._model(station.name), station.health(), station.active
        station.limits, now = model.limits, time.monotonic()
        if model.current and model.current.version in model.withdrawn:
            self._leave(station, Problem("withdrawn", "It was withdrawn."))
        elif active is None:
            return
        elif active.installed != model.current:
            if model.failure and model.phase is not Phase.FETCHING:  # The repair was given up.
                self._leave(station, model.failure)
        elif fault := find_fault(seen, model.limits, on_trial=model.untried) or self._bloat(
            station.name, active
        ):
            self._leave(station, fault)
        elif model.untried and trial_is_over(seen, model.limits, now):
            self._commit(station, active.installed)
        elif model.untried and now - seen.since > model.limits.trial_seconds:
            station.release_standby()  # An idle device does not hold two models for ever.
        if not model.untried and now - seen.since > LATER_WINDOW_SECONDS:
            station.forget_health()

    def _bloat(self, name: str, active: Running) -> Problem | None:
        """Against the whole budget, because one model's leak is no fault of the others."""
        return too_large(
            active.worker.memory_bytes(), self._core.memory_bytes, self._model(name).limits
        )

    def _commit(self, station: Station, installed: Installed) -> None:
        with self._core.journal.lock:
            if self._model(station.name).current != installed:
                return
            self._core.journal.change_model(station.name, lifecycle.committed, regardless=True)
            station.release_standby()
            station.forget_health()
        self._core.tell("committed", "It passed its trial.", station.name, installed.version)

    def _leave(self, station: Station, problem: Problem) -> None:
        model = self._model(station.name)
        assert model.current
        if self._stuck.get(station.name) != (situation := (model.held, problem.code)):
            try:
                self.revert(station.name, problem)
            except EdgefleetError as error:
                self._core.check_running()
                self._stuck[station.name] = situation
                message = f"{problem.message} It stays, because: {error}"
                self._core.tell("cannot_roll_back", message, station.name, model.current.version)
        elif problem.code == "too_much_memory" and station.active:
            station.active.worker.stop()  # With nowhere to go back to, a new worker mends a leak.

    def _revive(self, station: Station) -> None:
        name, dead = station.name, station.active
        failures, when = self._next_load.get(name, (0, 0.0))
        if (dead and not dead.worker.death()) or time.monotonic() < when:
            return
        model = self._model(name)
        try:
            running, troubles = self._first_that_loads(station, model.held)
        except (RejectedError, TamperedError) as error:
            self._next_load[name] = failures + 1, time.monotonic() + retry_delay(failures, 2, 300)
            station.give_up(str(error))
            if not failures:
                self._ask_for_repair(name, [str(error)])
            return
        self._next_load.pop(name, None)
        with self._core.journal.lock:
            if station.active is not dead:  # The installer has switched meanwhile.
                _discard(station, running)
                return
            station.place(running)
        self._core.wake_link.set()
        if troubles:
            self._ask_for_repair(name, troubles, crashing=_keeps_crashing(station))

    def _first_that_loads(
        self, station: Station, choices: Iterable[Installed]
    ) -> tuple[Running, list[str]]:
        """Also what was wrong on the way. Raises the first error if none loads."""
        errors: list[RejectedError | TamperedError] = []
        for installed in choices:
            ready = [it for it in (station.active, station.standby) if it and not it.worker.death()]
            if found := next((it for it in ready if it.installed == installed), None):
                return found, list(map(str, errors))
            again = station.active is not None and station.active.installed == installed
            seconds = 0 if again and _keeps_crashing(station) else ACCELERATOR_SECONDS
            try:
                running, intact = self._core.prover.reload(
                    station.name, installed, self._core.check_running, seconds
                )
            except (RejectedError, TamperedError) as error:
                errors.append(error)
            else:
                notes = [running.compromise, None if intact else "Its known answers are damaged."]
                return running, [*map(str, errors), *filter(None, notes)]
        raise errors[0]

    def _ask_for_repair(self, name: str, troubles: list[str], *, crashing: bool = False) -> None:
        def needed(model: ModelState) -> ModelState:
            resting = model.phase in (Phase.STEADY, Phase.TRIAL)
            return lifecycle.step(model, Event.NEEDED) if resting else model

        current = self._model(name).current
        self._core.tell("fallback", " ".join(troubles), name, current.version if current else None)
        if not crashing:  # A repair would only put it back on the accelerator that kills it.
            self._core.journal.change_model(name, needed, regardless=True)


def _keeps_crashing(station: Station) -> bool:
    return station.health().crashes >= CRASHES_BEFORE_THE_CPU


def _discard(station: Station, running: Running) -> None:
    if running not in (station.active, station.standby):
        running.worker.stop()
