"""Loads an artifact in a new worker and proves it: on its own processor, or else on the CPU."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import psutil
from msgspec.structs import replace

from edgefleet_agent.decisions.health import too_large, too_slow
from edgefleet_agent.serving.dispatcher import Dispatcher, Dispatchers
from edgefleet_agent.serving.lanes import with_lanes
from edgefleet_agent.serving.wire import Load
from edgefleet_agent.serving.worker import CrashedError, HungError, ModelInstance, Worker
from edgefleet_agent.settings import LiveSettings
from edgefleet_agent.shortage import ShortageError
from edgefleet_agent.state.sealing.models import NoRoomError
from edgefleet_agent.state.sealing.vault import LockedError
from edgefleet_agent.state.slots import Slots
from edgefleet_agent.threads import Check
from edgefleet_agent.update.accelerators import Accelerators
from edgefleet_common.errors import ModelError, UnavailableError
from edgefleet_ota.assignment import Limits
from edgefleet_ota.errors import (
    CodeNotAllowedError,
    RejectedError,
    TamperedError,
    WrongAnswersError,
)
from edgefleet_ota.formats import CODE
from edgefleet_ota.messages import MAX_TEXT, Installed, Problem
from edgefleet_ota.release import Artifact

# An engine that is not cached takes minutes to build. The CPU answers meanwhile.
ACCELERATOR_SECONDS = 20
# A load that sticks is given up for the fallback. The limit follows the artifact's last load.
FIRST_RELOAD_SECONDS, MIN_RELOAD_SECONDS, RELOAD_FACTOR = 600, 30, 10
WORKER_BYTES = 50 * 10**6  # Python, NumPy and the smallest runtime.


class UnfitError(RejectedError):
    """The artifact does not work here, or not within its limits."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.message)
        self.code = problem.code


class Prover:
    def __init__(
        self,
        slots: Slots,
        dispatchers: Dispatchers,
        settings: LiveSettings,
        stand_in: Callable[[], str | None],
        accelerators: Accelerators,
    ) -> None:
        self.accelerators = accelerators
        self.slots, self.dispatchers, self._stand_in = slots, dispatchers, stand_in
        self.settings, self.launch = settings, settings.local.launch
        self._load_seconds: dict[tuple[Installed, bool], float] = {}  # By whether on the CPU.
        self.memory_budget = settings.local.memory_for_workers()

    def free_memory(self) -> int:
        """The bytes that another worker could use."""
        return min(self._budget_left(), int(psutil.virtual_memory().available))

    def threads_for(self, name: str, installed: Installed) -> int:
        """The device's own setting, or else the fastest count on its kind of hardware."""
        model = self.dispatchers.records.get(name)
        return self.settings.now.threads or (model.threads if model else {}).get(
            installed.manifest, 0
        )

    def room_for_rollback(
        self, dispatcher: Dispatcher, limits: Limits
    ) -> AbstractContextManager[None]:
        """Stop the active worker meanwhile, if both do not fit in memory or on the accelerator."""
        active, standby = dispatcher.active, dispatcher.standby
        if not active or (standby and not standby.worker.death()):
            return nullcontext()
        may_stop = limits.stop_then_start or active.is_generator
        lacks_memory = may_stop and self.free_memory() < active.worker.memory_bytes()
        return dispatcher.unloaded() if lacks_memory or active.holds else nullcontext()

    def prove_candidate(
        self,
        artifact: Artifact,
        installed: Installed,
        limits: Limits,
        check: Check,
        threads: int | None = None,
    ) -> ModelInstance:
        """Load and prove a new artifact, beside whatever is serving and within the limits."""
        self._check_room(artifact)
        return self._start(artifact, installed, limits, check, check_answers=True, threads=threads)

    def reload(
        self, name: str, installed: Installed, check: Check, accelerator_seconds: float
    ) -> tuple[ModelInstance, bool]:
        """Load an artifact that was proved before. Also says whether all its files are intact.

        No limit applies, because a slow answer is better than none. Damaged known answers are no
        reason to stop serving a model that is itself intact.
        """
        artifact = self.slots.artifact(name, installed)
        sealed = self.slots.sealed.sealed_files(artifact)  # Decrypting them checks them.
        plain = (file for file in artifact.manifest.files if file not in sealed)
        if sealed and not self.slots.sealed.vault.is_expected:
            raise self._locked(name, installed)
        damaged = {file for file in plain if not self.slots.is_intact(artifact.release, file)}
        if vital := damaged - artifact.manifest.proof_files:
            raise TamperedError(f"{vital.pop().path} of {name}:{installed.version} is damaged.")
        try:
            running = self._start(
                artifact, installed, None, check, not damaged, accelerator_seconds
            )
        except LockedError as error:
            if self.slots.sealed.vault.is_open:  # It has come since, or something else is missing.
                raise
            raise self._locked(name, installed) from error
        return running, not damaged

    def reload_beside(self, name: str, installed: Installed, check: Check) -> ModelInstance:
        """Load an artifact that was proved before, if there is room for one more worker."""
        self._check_room(self.slots.artifact(name, installed))
        room = self._budget_left()
        running = self.reload(name, installed, check, ACCELERATOR_SECONDS)[0]
        _within(Limits(), room, running.worker)
        return running

    def _locked(self, name: str, installed: Installed) -> UnfitError:
        """Without the key a release does not load, so that one which is not sealed can serve."""
        message = f"{name}:{installed.version} is sealed. {self.slots.sealed.vault.reason}"
        return UnfitError(Problem(LockedError.code, message))

    def _budget_left(self) -> int:
        return max(0, self.memory_budget - self.dispatchers.memory_bytes())

    def _check_room(self, artifact: Artifact) -> None:
        needed = WORKER_BYTES + artifact.manifest.memory_bytes
        if self.slots.sealed.needs_memory(artifact):
            needed += artifact.manifest.model_bytes
        if needed > (free := self.free_memory()):
            message = f"It needs {needed / 1e6:.0f} MB of memory, and {free / 1e6:.0f} MB is spare."
            raise UnfitError(Problem("too_much_memory", message))

    def _start(
        self,
        artifact: Artifact,
        installed: Installed,
        limits: Limits | None,
        check: Check,
        check_answers: bool,
        accelerator_seconds: float | None = None,
        threads: int | None = None,
    ) -> ModelInstance:
        target, room = artifact.manifest.target, self._budget_left()
        name, allow_code = artifact.manifest.name, self.settings.local.allow_code
        threads = self.threads_for(name, installed) if threads is None else threads
        if CODE in artifact.manifest.requires and not allow_code:  # Whatever the order says.
            message = "It has Python steps, and this device's agent.toml lacks allow_code = true."
            raise UnfitError(Problem(CodeNotAllowedError.code, message))

        def attempt(on_cpu: bool, seconds: float | None = None) -> Worker:
            measure = bool(limits and limits.latency_ms)
            folder, key, start = str(artifact.release), (installed, on_cpu), time.monotonic()
            load = Load(folder, target.name, on_cpu, threads, check_answers, measure, allow_code)
            seconds = seconds or (limits.load_seconds if limits else self._reload_seconds(key))
            try:
                worker = with_lanes(self._launch_unsealed(artifact, load, seconds, check))
            except NoRoomError as error:
                raise UnfitError(Problem.of(error)) from error
            except UnfitError as error:
                if error.code == HungError.code:  # The device may only have become slower.
                    self._load_seconds[key] = seconds
                raise
            self._load_seconds[key] = time.monotonic() - start
            return _within(limits, room, worker)

        standing_in = self._stand_in() == target.name
        if standing_in or target.processor == "cpu":
            return ModelInstance(installed, attempt(standing_in), None, threads)
        return self._on_accelerator(artifact, installed, threads, attempt, accelerator_seconds)

    def _on_accelerator(
        self,
        artifact: Artifact,
        installed: Installed,
        threads: int,
        attempt: Callable[[bool, float | None], Worker],
        accelerator_seconds: float | None,
    ) -> ModelInstance:
        """Or else on the CPU. `attempt` takes whether to use that, and any time limit."""
        name, target = artifact.manifest.name, artifact.manifest.target
        kind = target.exclusive_accelerator
        reason = f"its workers keep dying on {target.processor}."
        if accelerator_seconds != 0:
            launch = partial(attempt, False, accelerator_seconds)
            try:
                worker = self.accelerators.load(name, kind, launch) if kind else launch()
            except UnfitError as error:
                reason = f"it failed on {target.processor}: {error}"
            else:
                if worker:
                    return ModelInstance(installed, worker, None, threads, holds=kind)
                assert kind
                worker, why = self._while_taken(name, kind, partial(attempt, True, None))
                return ModelInstance(installed, worker, why, threads, awaits=kind)
        try:
            return ModelInstance(
                installed, attempt(True, None), f"On the CPU, because {reason}", threads
            )
        except UnfitError as error:  # Some runtimes have nothing for a CPU.
            message = f"{error} It was tried on the CPU, because {reason}"
            raise UnfitError(Problem(error.code, message[:MAX_TEXT])) from error

    def _while_taken(
        self, name: str, kind: str, on_the_cpu: Callable[[], Worker]
    ) -> tuple[Worker, str | None]:
        """A worker on the CPU, and why. Waiting for a worker of its own model is no fallback."""
        owner = self.accelerators.owner(kind) or name
        taken = f"{kind} holds one model at a time, and {owner} has it."
        try:
            return on_the_cpu(), None if owner == name else f"On the CPU, because {taken}"
        except UnfitError as error:
            code = ShortageError.code if owner == name else "accelerator_taken"
            raise UnfitError(Problem(code, f"{taken} On the CPU: {error}"[:MAX_TEXT])) from error

    def _reload_seconds(self, key: tuple[Installed, bool]) -> float:
        if (last := self._load_seconds.get(key)) is None:
            return FIRST_RELOAD_SECONDS
        return min(max(MIN_RELOAD_SECONDS, RELOAD_FACTOR * last), Limits().load_seconds)

    def _launch_unsealed(
        self, artifact: Artifact, load: Load, seconds: float, check: Check
    ) -> Worker:
        """The worker starts while the TPM answers and the model is decrypted."""
        with self.slots.sealed.opened(artifact) as unsealing:
            if unsealing is None:
                return self._launch_twice(load, seconds, check)

            def check_both() -> None:
                check()
                unsealing.check()

            load = replace(load, unsealed=str(unsealing.folder))
            return self._launch_twice(load, seconds, check_both)

    def _launch_twice(self, load: Load, seconds: float, check: Check) -> Worker:
        try:
            try:
                return self.launch(load, seconds, check)
            except HungError:
                raise
            except CrashedError:  # Once may be the out-of-memory killer, or a person.
                return self.launch(load, seconds, check)
        except (ModelError, UnavailableError, WrongAnswersError) as error:
            raise UnfitError(Problem.of(error)) from error


def _within(limits: Limits | None, room: int, worker: Worker) -> Worker:
    problem = limits and (
        too_slow(worker.loaded.milliseconds, limits)
        or too_large(worker.memory_bytes(), room, limits)
    )
    if problem:
        worker.stop()
        raise UnfitError(problem)
    return worker
