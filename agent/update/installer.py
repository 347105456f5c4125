"""Carries out orders: fetch, prove beside the old release, record, switch.

It also repairs a release that is damaged or off its accelerator, in the same way.
"""

import errno
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from agent.core import Core, InterruptedWorkError
from agent.serving.worker import Running
from agent.state.identity import Membership
from agent.update import lifecycle
from agent.update.fetcher import Fetcher, Supply
from agent.update.lifecycle import Event, ModelState, Phase
from agent.update.prover import UnfitError
from ota.errors import RejectedError, TamperedError, TransferError
from ota.messages import MAX_TEXT, Installed, Problem
from ota.mqtt import retry_delay
from ota.transfer.source import Metered

INTERRUPTIONS_BEFORE_A_PAUSE = 3


class _Offline:
    def stream(self, name: str, offset: int = 0) -> Iterator[bytes]:
        raise TransferError("It is waiting for the server, or for an offline bundle.")


OFFLINE = Supply(_Offline(), lambda trust, source: 0)


class Installer:
    def __init__(self, core: Core, membership: Membership) -> None:
        self._core = core
        self._membership = membership
        self._supply = OFFLINE
        self._working = threading.Lock()
        self._make_way = threading.Event()
        self._retries: dict[str, tuple[int, int, float]] = {}  # Attempt, failures, when next.
        self._started = time.monotonic()
        self.delays: dict[str, Problem] = {}
        self.unrecorded_bytes: dict[str, int] = {}

    def connect(self, supply: Supply) -> None:
        self._supply = supply
        self._retries = {}
        self._core.wake_installer.set()

    def tend(self) -> None:
        """Make one try at each install that is due, and delete what is no longer needed."""
        for name, model in self._core.journal.state.models.items():
            with self._working:
                self._sweep(name)
                if model.phase is Phase.FETCHING and self._is_due(name, model):
                    self._try_online(name, model.order.attempt)

    def install_now(self, name: str, supply: Supply) -> None:
        """From a bundle, ahead of any download. A fault in the bundle holds nothing back."""
        self._make_way.set()
        with self._working:
            self._make_way.clear()
            if self._core.journal.state.models[name].phase is Phase.FETCHING:
                self._install(name, supply, metered=False)

    def _is_due(self, name: str, model: ModelState) -> bool:
        attempt, _, when = self._retries.get(name, (0, 0, 0.0))
        if model.interruptions >= INTERRUPTIONS_BEFORE_A_PAUSE:
            # Loading it may be what takes the board down. Let the old release serve in between.
            excess = min(model.interruptions - INTERRUPTIONS_BEFORE_A_PAUSE, 10)
            if time.monotonic() < self._started + 4 * 2**excess:
                return False
        return attempt != model.order.attempt or time.monotonic() >= when

    def _try_online(self, name: str, attempt: int) -> None:
        retries = self._retries
        try:
            self._install(name, self._supply, metered=True)
        except InterruptedWorkError:
            self._core.wake_installer.set()
        except (TransferError, OSError) as error:
            self._note_delay(name, error)
            failures = retries.get(name, (0, 0, 0.0))[1]
            retries[name] = attempt, failures + 1, time.monotonic() + retry_delay(failures, 2, 300)
        else:
            retries.pop(name, None)

    def _note_delay(self, name: str, error: Exception) -> None:
        if getattr(error, "errno", None) == errno.ENOSPC:  # Give the journal its room back.
            self._core.slots.drop_downloads(name)
        problem, before = Problem.of(error), self.delays.get(name)
        self.delays[name] = problem
        if before is None or before.code != problem.code:
            version = self._core.journal.state.models[name].order.version
            self._core.tell(problem.code, f"The update waits. {problem.message}", name, version)

    def _install(self, name: str, supply: Supply, *, metered: bool) -> None:
        model = self._core.journal.state.models[name]

        def check() -> None:
            self._core.check_running()
            now = self._core.journal.state.models[name]
            if self._make_way.is_set() or (now.order, now.failure) != (model.order, model.failure):
                raise InterruptedWorkError("A newer order took over.")
            if now.phase not in (Phase.FETCHING, Phase.PROVING):
                raise InterruptedWorkError("A rollback called the update off.")

        source = Metered(
            supply.source,
            count=lambda size: self._count(name, size),
            rate=self._rate if metered else lambda: None,
            pause=lambda seconds: self._pause(seconds, check),
        )
        fetcher = Fetcher(
            self._core.slots, self._membership, name, model.held, Supply(source, supply.now)
        )
        with self._settling(name, model):
            try:
                self._switch(name, *self._best_provable(name, model, fetcher, check), check)
            except (RejectedError, TamperedError) as error:
                if not metered and not isinstance(error, UnfitError):
                    raise
                self._fail(name, model, Problem.of(error), check)

    def _best_provable(
        self, name: str, model: ModelState, fetcher: Fetcher, check: Callable[[], None]
    ) -> tuple[Running, str | None]:
        journal, unfit = self._core.journal, []
        limits = model.order.limits if model.order_unmet else model.limits
        for installed in _candidates(model):
            self._step(name, Event.NEEDED, check)
            artifact = fetcher.fetch(installed)
            self.delays.pop(name, None)
            self._step(name, Event.FETCHED, check)
            if model.order_unmet:
                self._core.station(name).release_standby()  # Never three workers for one model.
            try:
                running = self._core.prover.prove_candidate(artifact, installed, limits, check)
            except UnfitError as error:
                unfit.append(Problem(error.code, f"{installed.target}: {error}"))
                if installed not in journal.state.models[name].held:
                    self._core.tell(error.code, unfit[-1].message, name, installed.version)
            else:
                return running, " ".join(problem.message for problem in unfit)[:MAX_TEXT] or None
        raise UnfitError(Problem(unfit[0].code, " ".join(problem.message for problem in unfit)))

    def _step(self, name: str, event: Event, check: Callable[[], None]) -> None:
        with self._core.journal.lock:
            check()
            self._core.journal.change_model(name, lambda model: lifecycle.step(model, event))

    def _switch(
        self, name: str, running: Running, compromise: str | None, check: Callable[[], None]
    ) -> None:
        journal, station, new = self._core.journal, self._core.station(name), running.installed
        with journal.lock:
            try:
                check()
                # Record first: after a power cut, the device must know that it is on trial.
                journal.change_model(name, lambda model: lifecycle.switched(model, new, compromise))
            except BaseException:
                running.worker.stop()
                raise
            model, old = journal.state.models[name], station.active
            station.limits = model.limits
            ready = model.untried and old is not None and old.installed in model.fallbacks
            station.place(running, keep_old_ready=ready)
        execution = running.worker.loaded.execution
        where = f"{execution.runtime} ({execution.processor}{', standing in' * execution.stand_in})"
        self._core.tell("switched", f"Serving {new.target} on {where}.", name, new.version)
        for reason in filter(None, (compromise, running.compromise)):
            self._core.tell("fallback", reason, name, new.version)

    def _fail(
        self, name: str, model: ModelState, problem: Problem, check: Callable[[], None]
    ) -> None:
        with self._core.journal.lock:
            check()
            self._core.journal.change_model(
                name, lambda now: lifecycle.failed(now, problem), regardless=True
            )
        self.delays.pop(name, None)
        version = _candidates(model)[0].version
        self._core.tell(problem.code, f"Refused. {problem.message}", name, version)

    @contextmanager
    def _settling(self, name: str, begun: ModelState) -> Iterator[None]:
        """However a try ends, record its bytes and leave the model where another can begin."""

        def settle(model: ModelState) -> ModelState:
            received = self.unrecorded_bytes.pop(name, 0)
            if model.order.attempt == begun.order.attempt:
                model = replace(model, bytes_received=model.bytes_received + received)
            return lifecycle.step(model, Event.NEEDED) if model.phase is Phase.PROVING else model

        try:
            yield
        finally:
            self._core.journal.change_model(name, settle, regardless=True)

    def _sweep(self, name: str) -> None:
        with self._core.journal.lock:
            # Until the disk has caught up, a restart would need what the old record names.
            if not self._core.journal.catch_up():
                return
            model = self._core.journal.state.models[name]
        if model.phase in (Phase.FETCHING, Phase.PROVING):
            self._core.slots.sweep(name, [*model.held, *_candidates(model)])
        else:
            self._core.slots.sweep(name, model.held)
            self._core.slots.drop_downloads(name)

    def _count(self, name: str, size: int) -> None:
        self.unrecorded_bytes[name] = self.unrecorded_bytes.get(name, 0) + size

    def _rate(self) -> int | None:
        caps = (self._core.settings.bytes_per_second, self._core.journal.state.bytes_per_second)
        return min(filter(None, caps), default=None)

    @staticmethod
    def _pause(seconds: float, check: Callable[[], None]) -> None:
        until = time.monotonic() + seconds
        check()
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))
            check()


def _candidates(model: ModelState) -> list[Installed]:
    """Best first. In a rollback, what the device holds comes first, because it needs no network."""
    order, current = model.order, model.current
    offered = [Installed(order.version or "", it.target, it.manifest) for it in order.choices]
    if current is None or model.order_unmet:
        return sorted(offered, key=lambda it: order.rollback and it not in model.held)
    others = [it for it in offered if it.version == current.version and it != current]
    return [current, *others]
