"""Tries a release of the agent on a copy of the device's records, while the old agent serves."""

import select
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from edgefleet_agent.selfupdate import records
from edgefleet_agent.selfupdate.environment import Environment
from edgefleet_agent.selfupdate.handover import MAX_MESSAGE_BYTES
from edgefleet_agent.serving import children
from edgefleet_agent.serving.dispatcher import Dispatchers
from edgefleet_agent.serving.worker import ModelInstance
from edgefleet_agent.settings import Settings
from edgefleet_agent.state.journal import Journal
from edgefleet_agent.state.sealing.memory_folder import MemoryFolders
from edgefleet_agent.state.sealing.tpm import NO_TPM
from edgefleet_agent.state.slots import Slots
from edgefleet_agent.threads import Check
from edgefleet_agent.update.prover import ACCELERATOR_SECONDS, WORKER_BYTES, Prover, UnfitError
from edgefleet_common.units import duration
from edgefleet_ota.errors import RejectedError, TamperedError
from edgefleet_ota.formats import FORMAT, decode
from edgefleet_ota.messages import MAX_TEXT, Problem


class RehearsalPlan(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    folder: str
    threads: int
    seconds: float
    processors: dict[str, str]  # Where each model runs now, and so must still.
    allow_code: bool = False
    tpm: str = NO_TPM
    seal_models: bool = False


class RehearsalResult(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    code_path: str = msgspec.field(name="home")  # A file of the agent that really ran.
    problem: Problem | None = None


class Rehearsal:
    """The old agent's side of a rehearsal. `rehearsal_main` is the new agent's."""

    def __init__(
        self,
        folder: Path,
        journal: Journal,
        dispatchers: Dispatchers,
        slots: Slots,
        settings: Settings,
    ) -> None:
        self._folder, self._copy = folder, folder / "rehearsal"
        self._journal, self._dispatchers, self._slots = journal, dispatchers, slots
        self._settings = settings

    def working_models(self) -> dict[str, ModelInstance]:
        """The models that answer as they should. A fault of any other is not the new agent's."""
        return {
            name: running
            for name, model in self._dispatchers.records.items()
            if (running := self._dispatchers.get(name).active)
            and running.installed == model.current
            and not running.worker.death()
            and self._slots.is_whole(name, running.installed)
        }

    def run(self, release: Environment, seconds: float, check: Check) -> None:
        """Rehearse a release. Raises UnfitError if it fails."""
        try:
            self._run_once(release, seconds, check)
        except UnfitError as error:
            if error.code != "crashed":  # Once may be the out-of-memory killer, or a person.
                raise
            self._run_once(release, seconds, check)

    def delete_folder(self) -> None:
        shutil.rmtree(self._copy, ignore_errors=True)
        MemoryFolders(self._copy).clear()  # It may have been killed as it loaded a sealed model.

    def _run_once(self, release: Environment, seconds: float, check: Check) -> None:
        # An accelerator that holds one model has no room for a second. The trial proves those.
        models = self.working_models().items()
        workers = {name: it.worker for name, it in models if not (it.holds or it.awaits)}
        needed = WORKER_BYTES + max((it.memory_bytes() for it in workers.values()), default=0)
        if needed > (free := psutil.virtual_memory().available):
            message = (
                f"Trying it needs {needed / 1e6:.0f} MB of memory, and {free / 1e6:.0f} MB is free."
            )
            raise UnfitError(Problem("too_much_memory", message))
        processors = {name: it.loaded.execution.processor for name, it in workers.items()}
        plan = RehearsalPlan(
            folder=str(self._copy),
            threads=self._settings.threads,
            seconds=seconds,
            processors=processors,
            allow_code=self._settings.allow_code,
            tpm=self._settings.tpm,
            seal_models=self._settings.seal_models,
        )
        self.delete_folder()
        try:
            self._journal.atomically(lambda: records.copy(self._folder, self._copy))
            (self._copy / "models").symlink_to(self._folder / "models")
            result = _run_new_agent(release, plan, check)
            if problem := result.problem or records.why_unreadable(self._copy):
                raise UnfitError(problem)
        finally:
            self.delete_folder()
        environment = Path(release.python).parents[1].resolve()
        if not Path(result.code_path).resolve().is_relative_to(environment):
            message = f"The agent in {result.code_path[-300:]} ran in its place. Is PYTHONPATH set?"
            raise UnfitError(Problem("shadowed", message))


def _run_new_agent(release: Environment, plan: RehearsalPlan, check: Check) -> RehearsalResult:
    deadline = time.monotonic() + plan.seconds
    link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with link, theirs, tempfile.TemporaryFile(dir=plan.folder) as errors:
        link.send(msgspec.json.encode(plan))
        with children.spawn(release.module("rehearse"), theirs, release.python, errors) as process:
            theirs.close()
            try:
                while not select.select([link], [], [], 0.1)[0]:
                    check()
                    if time.monotonic() > deadline:
                        late = f"It did not pass its checks within {duration(plan.seconds)}."
                        raise UnfitError(Problem("hung", late))
                with suppress(ConnectionError):
                    if data := link.recv(MAX_MESSAGE_BYTES):
                        return decode(data, RehearsalResult, "new agent's answer")
                with suppress(subprocess.TimeoutExpired):
                    process.wait(30)
            finally:
                process.kill()
        errors.seek(max(0, errors.seek(0, 2) - 400))
        last_line = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    if process.returncode < 0:
        raise UnfitError(Problem("crashed", f"It died of signal {-process.returncode}."))
    raise UnfitError(Problem("does_not_start", f"It does not start. {last_line}".strip()))


def prove_model(
    prover: Prover, name: str, check: Check, accelerator_seconds: float = ACCELERATOR_SECONDS
) -> ModelInstance:
    """Load a model, check its known answers, and let it serve.

    A new agent does this in its rehearsal, and again before it takes requests. Unlike a model's
    supervisor, it falls back to nothing and records nothing, because a failure is the agent's.
    """
    model = prover.dispatchers.records.get(name)
    if model is None or model.current is None:
        raise UnfitError(Problem("unreadable_state", f"It finds no record of {name}."))
    try:
        running, _ = prover.reload(name, model.current, check, accelerator_seconds)
    except (RejectedError, TamperedError) as error:
        message = f"With this agent, {name}:{model.current.version} fails. {error}"
        raise UnfitError(Problem(error.code, message[:MAX_TEXT])) from error
    prover.dispatchers.get(name).place(running)
    return running
