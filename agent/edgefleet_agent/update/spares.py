"""Loads a second worker for a model when its requests need one. The keeper's thread does it."""

import time

from edgefleet_agent.core import Core, InterruptedWorkError
from edgefleet_agent.decisions.lifecycle import ModelState, Phase
from edgefleet_agent.decisions.retries import Retries
from edgefleet_ota.errors import RejectedError, TamperedError


class SpareWorkers:
    def __init__(self, core: Core, name: str) -> None:
        self._core, self._name, self._station = core, name, core.station(name)
        self._replacements, self._standbys = Retries(), Retries()

    @property
    def _model(self) -> ModelState:
        return self._core.journal.state.models[self._name]

    def run_once(self) -> None:
        self._replace_late()
        self._tend_standby()

    def _replace_late(self) -> None:
        """Loads a second worker, if there is room, for the requests behind one that may hang."""
        station = self._station
        if (late := station.to_replace()) is None:
            self._replacements = Retries()
            return
        prover = self._core.prover
        if not self._replacements.are_due or prover.free < late.worker.memory_bytes():
            return

        def check() -> None:
            self._core.check_running()
            if station.active is not late or not (station.is_late(late) or late.worker.death()):
                raise InterruptedWorkError("The worker has answered after all.")

        try:
            with station.loading():
                running = prover.reload_beside(self._name, late.installed, check)
        except (RejectedError, TamperedError):
            self._replacements.put_off()
            return
        with self._core.journal.lock:
            if station.active is not late:
                station.retire(running)
                return
            station.place(running)
        message = "Its worker is late with a request. Another has taken over."
        self._core.tell("worker_late", message, self._name, late.installed.version)

    def _tend_standby(self) -> None:
        """Loads the release before this one, once a request needs it as a second opinion."""
        station, model, standby = self._station, self._model, self._station.standby
        updating = model.phase in (Phase.PROVING, Phase.SHADOWING)  # Never three workers.
        active, able = station.active, bool(model.fallbacks) and self._standbys.are_due
        able = able and not updating and active is not None and active.installed == model.current
        needed = time.monotonic() < station.standby_needed_until
        if not needed or (standby and not standby.worker.death()):
            station.can_load_standby = able
            return
        running = None
        if able:
            try:
                with station.loading():
                    running = self._core.prover.reload_beside(
                        self._name, model.fallbacks[0], self._core.check_running
                    )
            except (RejectedError, TamperedError):
                self._standbys.put_off()
        with self._core.journal.lock:
            now = self._model
            if (now.held, now.phase, station.standby) == (model.held, model.phase, standby):
                station.keep_ready(running)
            elif running:
                self._station.retire(running)
