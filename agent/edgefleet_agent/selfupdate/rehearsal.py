"""Tries a release on a copy of the device's records, while the old agent still serves."""

import select
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from edgefleet_agent.core import Core
from edgefleet_agent.selfupdate import records
from edgefleet_agent.selfupdate.environment import Environment
from edgefleet_agent.selfupdate.handover import MAX_MESSAGE_BYTES
from edgefleet_agent.serving import children
from edgefleet_agent.serving.worker import Running
from edgefleet_agent.update.prover import WORKER_BYTES, UnfitError
from edgefleet_common.units import duration
from edgefleet_ota.formats import FORMAT, decode
from edgefleet_ota.messages import Problem

STAGE = "rehearsal"


class RehearsalPlan(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    folder: str
    threads: int
    seconds: float
    processors: dict[str, str]  # Where each model runs now, and so must still.


class RehearsalResult(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    home: str  # Of the code that ran.
    problem: Problem | None = None


def sound_models(core: Core) -> dict[str, Running]:
    """Those that answer as they should. What is wrong with another is no release's fault."""
    return {
        name: running
        for name, model in core.journal.state.models.items()
        if (running := core.station(name).active)
        and running.installed == model.current
        and not running.worker.death()
        and core.slots.is_whole(name, running.installed)
    }


def rehearse(core: Core, release: Environment, seconds: float, check: Callable[[], None]) -> None:
    """Raises UnfitError if the release fails. `check` raises to call it off."""
    try:
        _rehearse_once(core, release, seconds, check)
    except UnfitError as error:
        if error.code != "crashed":  # Once may be the out-of-memory killer, or a person.
            raise
        _rehearse_once(core, release, seconds, check)


def clear_stage(core: Core) -> None:
    shutil.rmtree(core.folder / STAGE, ignore_errors=True)


def _rehearse_once(
    core: Core, release: Environment, seconds: float, check: Callable[[], None]
) -> None:
    models, stage = sound_models(core), core.folder / STAGE
    needed = WORKER_BYTES + max((it.worker.memory_bytes() for it in models.values()), default=0)
    if needed > (free := psutil.virtual_memory().available):
        message = (
            f"Trying it needs {needed / 1e6:.0f} MB of memory, and {free / 1e6:.0f} MB is free."
        )
        raise UnfitError(Problem("too_much_memory", message))
    processors = {name: it.worker.loaded.execution.processor for name, it in models.items()}
    script = RehearsalPlan(
        folder=str(stage), threads=core.settings.threads, seconds=seconds, processors=processors
    )
    clear_stage(core)
    try:
        with core.journal.lock:
            records.copy(core.folder, stage)
        (stage / "models").symlink_to(core.folder / "models")
        review = _perform(release, script, check)
        if problem := review.problem or records.why_unreadable(stage):
            raise UnfitError(problem)
    finally:
        clear_stage(core)
    if not Path(review.home).resolve().is_relative_to(Path(release.python).parents[1].resolve()):
        message = f"The agent in {review.home[-300:]} ran in its place. Is PYTHONPATH set?"
        raise UnfitError(Problem("shadowed", message))


def _perform(
    release: Environment, script: RehearsalPlan, check: Callable[[], None]
) -> RehearsalResult:
    deadline = time.monotonic() + script.seconds
    link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with link, theirs, tempfile.TemporaryFile(dir=script.folder) as errors:
        link.send(msgspec.json.encode(script))
        with children.spawn(release.module("rehearse"), theirs, release.python, errors) as process:
            theirs.close()
            try:
                while not select.select([link], [], [], 0.1)[0]:
                    check()
                    if time.monotonic() > deadline:
                        late = f"It did not pass its checks within {duration(script.seconds)}."
                        raise UnfitError(Problem("hung", late))
                with suppress(ConnectionError):
                    if data := link.recv(MAX_MESSAGE_BYTES):
                        return decode(data, RehearsalResult, "new agent's answer")
                with suppress(subprocess.TimeoutExpired):
                    process.wait(30)
            finally:
                process.kill()
        errors.seek(max(0, errors.seek(0, 2) - 400))
        last_words = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    if process.returncode < 0:
        raise UnfitError(Problem("crashed", f"It died of signal {-process.returncode}."))
    raise UnfitError(Problem("does_not_start", f"It does not start. {last_words}".strip()))
