"""Loads a second worker for a model when its requests or its settings need one."""

import time

from msgspec.structs import replace

from edgefleet_agent.decisions import lifecycle
from edgefleet_agent.decisions.health import TOO_SLOW, may_load_standby
from edgefleet_agent.decisions.retries import Retries
from edgefleet_agent.serving.worker import ModelInstance
from edgefleet_agent.shortage import TOO_MUCH_MEMORY
from edgefleet_agent.threads import InterruptedWorkError, StopFlag
from edgefleet_agent.update.controller import ModelController
from edgefleet_agent.update.prover import Prover
from edgefleet_ota.errors import RejectedError, TamperedError
from edgefleet_ota.messages import Problem


def has_other_threads(running: ModelInstance, threads: int) -> bool:
    """An accelerator's worker is left alone: threads matter little there, and a load is slow."""
    return running.threads != threads and running.worker.loaded.execution.processor == "cpu"


class SpareWorkers:
    def __init__(self, model: ModelController, prover: Prover, stopping: StopFlag) -> None:
        self._model, self._dispatcher = model, model.dispatcher
        self._prover, self._stopping = prover, stopping
        self._replacements, self._standbys, self._rethreads = Retries(), Retries(), Retries()
        self._moves = Retries()

    def run_once(self) -> None:
        self._replace_late_worker()
        self._load_standby_if_needed()
        self._follow_threads()
        self._take_accelerator()
        self._give_up_accelerators()

    def blames_threads(self, problem: Problem) -> bool:
        """Whether a slow release gets another worker, because `threads` changed since its proof."""
        active, settings = self._dispatcher.active, self._prover.settings
        proved = self._model.state.proved_threads
        if problem.code != TOO_SLOW or proved is None:
            return False
        if not (active and has_other_threads(active, proved)):
            return False
        if active.threads == self._prover.threads_for(self._model.name, active.installed):
            release, manifest = active.installed, active.installed.manifest
            if active.threads and not settings.now.threads:  # A timing chose them.
                self._model.change(
                    lambda it: lifecycle.threads_given_up(it, manifest), even_if_unsaved=True
                )
            else:
                name = f"{self._model.name}:{release.version}"
                settings.blame_threads(f"They make {name} too slow. {problem.message}")
        wanted = self._prover.threads_for(self._model.name, active.installed)
        return wanted != active.threads and not self._rethreads.has_failed(wanted)

    def _follow_threads(self) -> None:
        """Let a worker take over that has the threads which the settings or a timing now give."""
        dispatcher, settings = self._dispatcher, self._prover.settings
        tried, old = settings.state, dispatcher.active
        wanted = self._prover.threads_for(dispatcher.name, old.installed) if old else 0
        if not (old and has_other_threads(old, wanted)):
            return
        if not self._rethreads.is_due(time.monotonic(), wanted):
            return
        try:
            with dispatcher.loading():
                new = self._prover.reload_beside(
                    dispatcher.name, old.installed, self._stopping.check
                )
        except (RejectedError, TamperedError) as error:
            self._rethreads.add_failure(time.monotonic(), wanted)
            fault = f"A second worker of {dispatcher.name} must take over, and cannot. {error}"
            settings.end_trial("threads", tried, fault)
        else:
            self._rethreads.reset()
            state = self._model.state
            if self._model.replace_worker(old, new) and state.untried and state.limits.latency_ms:
                dispatcher.forget_health()  # The old worker's speed says nothing of this one's.

    def _take_accelerator(self) -> None:
        """Move from the CPU to the accelerator that it has waited for, once that is free."""
        dispatcher, prover, old = self._dispatcher, self._prover, self._dispatcher.active
        if not (old and old.awaits) or self._model.state.has_candidate:
            return
        is_free = prover.accelerators.is_free_for(dispatcher.name, old.awaits)
        if not (is_free and self._moves.is_due(time.monotonic(), old)):
            return
        try:
            with dispatcher.loading():
                new = prover.reload_beside(dispatcher.name, old.installed, self._stopping.check)
        except (RejectedError, TamperedError) as error:
            self._moves.add_failure(time.monotonic(), old)
            if error.code == TOO_MUCH_MEMORY:  # The supervisor then loads it in its place.
                with dispatcher.unloaded():
                    return
        else:
            if self._model.replace_worker(old, new) and new.fallback_reason:
                self._model.request_repair([new.fallback_reason])

    def _give_up_accelerators(self) -> None:
        """Let other models have an accelerator that the release which serves does not use."""
        state, active = self._model.state, self._dispatcher.active
        if self._dispatcher.candidate or not (
            state.accelerators and active and active.installed == state.current
        ):
            return
        if not (active.holds or active.awaits or active.fallback_reason or state.is_updating):
            self._model.change(
                lambda it: replace(it, accelerators=()) if it == state else it, even_if_unsaved=True
            )

    def _replace_late_worker(self) -> None:
        """Load a second worker, if there is room, for the requests behind one that may hang."""
        dispatcher, prover = self._dispatcher, self._prover
        if (late := dispatcher.to_replace()) is None:
            self._replacements.reset()
            return
        is_due = self._replacements.is_due(time.monotonic())
        if not is_due or prover.free_memory() < late.worker.memory_bytes():
            return

        def check() -> None:
            self._stopping.check()
            if dispatcher.active is not late or not (
                dispatcher.is_late(late) or late.worker.death()
            ):
                raise InterruptedWorkError("The worker has answered after all.")

        try:
            with dispatcher.loading():
                new = prover.reload_beside(dispatcher.name, late.installed, check)
        except (RejectedError, TamperedError):
            self._replacements.add_failure(time.monotonic())
            return
        if self._model.replace_worker(late, new):
            message = "Its worker is late with a request. Another has taken over."
            self._model.report("worker_late", message, late.installed.version)

    def _load_standby_if_needed(self) -> None:
        """Load the release before this one, once a failed request needs a second try on it."""
        dispatcher, state, now = self._dispatcher, self._model.state, time.monotonic()
        active, old = dispatcher.active, dispatcher.standby
        is_allowed = may_load_standby(state, active.installed if active else None)
        if is_allowed and active and state.limits.stop_then_start and not old:
            is_allowed = self._prover.free_memory() >= active.worker.memory_bytes()
        can_load = is_allowed and self._standbys.is_due(now)
        if now >= dispatcher.standby_needed_until or (old and not old.worker.death()):
            dispatcher.can_load_standby = can_load
            return
        new = None
        if can_load:
            try:
                with dispatcher.loading():
                    new = self._prover.reload_beside(
                        dispatcher.name, state.fallbacks[0], self._stopping.check
                    )
            except (RejectedError, TamperedError):
                self._standbys.add_failure(time.monotonic())
        self._model.replace_standby(state, old, new)
