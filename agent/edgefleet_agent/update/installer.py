"""Carries out one model's orders: fetch, prove beside the old release, record, switch.

It also repairs a release that is damaged or off its accelerator, in the same way.
"""

import errno
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from msgspec.structs import replace

from edgefleet_agent.core import Core, InterruptedWorkError
from edgefleet_agent.decisions import lifecycle
from edgefleet_agent.decisions.lifecycle import Event, ModelState, Phase
from edgefleet_agent.serving.worker import CrashedError, HungError, Running
from edgefleet_agent.shortage import TOO_MUCH_MEMORY, ShortageError
from edgefleet_agent.update.fetcher import Fetcher, UpdateSource
from edgefleet_agent.update.prover import ACCELERATOR_SECONDS, UnfitError
from edgefleet_agent.update.sources import Downloader
from edgefleet_agent.update.switch import (
    Answered,
    go_back,
    recent_answers,
    record_answers,
    room_to_go_back,
    take_up,
    tend_shadow,
)
from edgefleet_ota.errors import RejectedError, TamperedError, TransferError
from edgefleet_ota.messages import MAX_TEXT, Installed, Problem
from edgefleet_ota.mqtt import retry_delay

INTERRUPTIONS_BEFORE_A_PAUSE = 3
LACK_OF_ROOM = (TOO_MUCH_MEMORY, CrashedError.code, ShortageError.code)  # How it can show.

Check = Callable[[], None]  # Raises to call the work off.


def pause_after(interruptions: int) -> float:
    """Loading a release may be what takes the board down. Let the old one serve in between."""
    excess = interruptions - INTERRUPTIONS_BEFORE_A_PAUSE
    return 4 * 2.0 ** min(excess, 10) if excess >= 0 else 0


def _may_pass(model: ModelState, installed: Installed, code: str) -> bool:
    """What has worked here before is not given up because the device is short of something."""
    has_worked = installed in model.held and not model.wants_better_artifact
    return code in (*LACK_OF_ROOM, HungError.code) if has_worked else code == ShortageError.code


class Installer:
    def __init__(self, core: Core, supplier: Downloader, name: str) -> None:
        self._core, self._supplier, self._name = core, supplier, name
        self._working = threading.Lock()
        self._make_way = threading.Event()
        self._failures = 0
        self._retry: tuple[object, float] = (None, 0.0)  # What failed, and when to try it again.
        self._started = time.monotonic()
        self.delay: Problem | None = None
        self.unrecorded_bytes = 0

    @property
    def _model(self) -> ModelState:
        return self._core.journal.state.models[self._name]

    def run_once(self) -> None:
        """Make one try at what is due, and delete what is no longer needed."""
        with self._working:
            tend_shadow(self._core, self._name)
            self._sweep()
            fetching = self._model.phase is Phase.FETCHING
            if (fetching or self._name in self._core.to_mend) and self._is_due():
                self._try_online(self._install if fetching else self._mend_fallbacks)

    def install_now(self, supply: UpdateSource) -> None:
        """From a bundle, ahead of any download. A fault in the bundle holds nothing back."""
        self._make_way.set()
        with self._working:
            self._make_way.clear()
            tend_shadow(self._core, self._name)
            if self._model.phase in (Phase.STEADY, Phase.TRIAL) and self._is_damaged():
                self._step(Event.NEEDED, self._core.check_running)
            if self._model.phase is Phase.FETCHING:
                self._install(supply)

    def _is_damaged(self) -> bool:
        current = self._model.current
        return current is not None and not self._core.slots.is_whole(self._name, current)

    def _is_due(self) -> bool:
        if time.monotonic() < self._started + pause_after(self._model.interruptions):
            return False
        situation, when = self._retry
        return situation != self._situation() or time.monotonic() >= when

    def _situation(self) -> object:
        return self._model.order.attempt, self._supplier.online

    def _try_online(self, work: Callable[[UpdateSource], None]) -> None:
        situation = self._situation()
        try:
            work(self._supplier.online)
        except InterruptedWorkError:
            self._core.wake_installer.set()
        except (TransferError, OSError) as error:
            self._note_delay(error)
            self._failures = self._failures + 1 if situation == self._retry[0] else 0
            self._retry = situation, time.monotonic() + retry_delay(self._failures, 2, 300)

    def _note_delay(self, error: Exception) -> None:
        if getattr(error, "errno", None) == errno.ENOSPC:  # Give the journal its room back.
            self._core.slots.drop_downloads(self._name)
        before, self.delay = self.delay, (problem := Problem.of(error))
        if before is None or before.code != problem.code:
            message = f"The update waits. {problem.message}"
            self._core.tell(problem.code, message, self._name, self._model.order.version)

    def _mend_fallbacks(self, supply: UpdateSource) -> None:
        model = self._model

        def check() -> None:
            self._core.check_running()
            if self._make_way.is_set() or self._model.order != model.order:
                raise InterruptedWorkError("A newer order took over.")

        with self._settling(model):
            for installed in model.fallbacks:
                self._fetcher(model, supply, check).fetch(installed)
        self._core.to_mend.discard(self._name)

    def _install(self, supply: UpdateSource) -> None:
        model = self._model

        def check() -> None:
            self._core.check_running()
            now = self._model
            if self._make_way.is_set() or (now.order, now.failure) != (model.order, model.failure):
                raise InterruptedWorkError("A newer order took over.")
            if now.phase not in (Phase.FETCHING, Phase.PROVING):
                raise InterruptedWorkError("A rollback called the update off.")

        with self._settling(model):
            if self._went_back(model, check):
                return
            try:
                self._take_up_best(model, self._fetcher(model, supply, check), check)
            except (RejectedError, TamperedError) as error:
                if supply.is_a_bundle and not isinstance(error, UnfitError):
                    raise
                self._fail(model, Problem.of(error), check)

    def _went_back(self, model: ModelState, check: Check) -> bool:
        """An ordered rollback to a release that is held needs no disk, network or spare memory."""
        wanted, standby = lifecycle.candidates(model)[0], self._core.station(self._name).standby
        if not model.order.rollback or wanted not in model.fallbacks:
            return False
        with suppress(RejectedError, TamperedError), room_to_go_back(self._core, self._name):
            if standby is None or standby.installed != wanted or standby.worker.death():
                standby, _ = self._core.prover.reload(
                    self._name, wanted, check, ACCELERATOR_SECONDS
                )
            go_back(self._core, self._name, standby, check)
            return True
        return False

    def _fetcher(self, model: ModelState, supply: UpdateSource, check: Check) -> Fetcher:
        verified = (*model.held, *filter(None, [model.staged]))
        counted = self._supplier.metered(supply, self._count, check)
        return Fetcher(self._core.slots, self._supplier.keystore, self._name, verified, counted)

    def _take_up_best(self, model: ModelState, fetcher: Fetcher, check: Check) -> None:
        """The first artifact that can be proved here."""
        station, unfit = self._core.station(self._name), list[Problem]()
        may_pass = False
        for installed in lifecycle.candidates(model):
            self._step(Event.NEEDED, check)
            fetcher.fetch(installed)
            self.delay = None
            self._step(Event.FETCHED, check)
            if model.order_unmet:  # Never three workers for one model.
                station.release_standby()
            station.stop_retired()
            with ExitStack() as room:
                try:
                    running, recorded = self._prove(model, installed, room, check)
                except UnfitError as error:
                    unfit.append(Problem(error.code, f"{installed.target}: {error}"))
                    may_pass |= _may_pass(model, installed, error.code)
                    if installed not in self._model.held and error.code != ShortageError.code:
                        told = (error.code, unfit[-1].message, self._name, installed.version)
                        self._core.tell(*told)
                    continue
                compromise = " ".join(problem.message for problem in unfit)[:MAX_TEXT] or None
                take_up(self._core, self._name, running, compromise, check, recorded)
                return
        reasons = " ".join(problem.message for problem in unfit)
        raise ShortageError(reasons) if may_pass else UnfitError(Problem(unfit[0].code, reasons))

    def _prove(
        self, model: ModelState, installed: Installed, room: ExitStack, check: Check
    ) -> tuple[Running, Iterable[Answered]]:
        """Beside the old release. Failing that, and if allowed, in its place until `room` ends."""
        station, artifact = (
            self._core.station(self._name),
            self._core.slots.artifact(self._name, installed),
        )
        limits = model.order.limits if model.order_unmet else model.limits
        try:
            running = self._core.prover.prove_candidate(artifact, installed, limits, check)
        except UnfitError as error:
            is_covered = station.active is not None and station.active.installed != model.current
            may_stop = not model.order.shadow if model.order_unmet else is_covered
            if not (limits.stop_then_start and may_stop and error.code in LACK_OF_ROOM):
                raise
        else:
            return running, recent_answers(station)
        message = "Both do not fit. The old release will stop once its answers are recorded."
        self._core.tell("stopping_first", message, self._name, installed.version)
        recorded = record_answers(self._core, self._name, check) if model.order_unmet else []
        room.enter_context(station.vacated())
        return self._core.prover.prove_candidate(artifact, installed, limits, check), recorded

    def _step(self, event: Event, check: Check) -> None:
        with self._core.journal.lock:
            check()
            self._core.journal.change_model(self._name, lambda model: lifecycle.step(model, event))

    def _fail(self, model: ModelState, problem: Problem, check: Check) -> None:
        with self._core.journal.lock:
            check()
            self._core.journal.change_model(
                self._name, lambda now: lifecycle.failed(now, problem), even_if_unsaved=True
            )
        self.delay, version = None, lifecycle.candidates(model)[0].version
        self._core.tell(problem.code, f"Refused. {problem.message}", self._name, version)

    @contextmanager
    def _settling(self, begun: ModelState) -> Iterator[None]:
        """However a try ends, record its bytes and leave the model where another can begin."""

        def settle(model: ModelState) -> ModelState:
            received, self.unrecorded_bytes = self.unrecorded_bytes, 0
            if model.order.attempt == begun.order.attempt:
                model = replace(model, bytes_received=model.bytes_received + received)
            return lifecycle.step(model, Event.NEEDED) if model.phase is Phase.PROVING else model

        try:
            yield
        finally:
            self._core.journal.change_model(self._name, settle, even_if_unsaved=True)

    def _sweep(self) -> None:
        with self._core.journal.lock:
            # Until the disk has caught up, a restart would need what the old record names.
            if not self._core.journal.catch_up():
                return
            model, slots = self._model, self._core.slots
        if model.phase not in (Phase.STEADY, Phase.TRIAL):
            slots.sweep(self._name, [*model.held, *lifecycle.candidates(model)])
        elif self._name not in self._core.to_mend:
            slots.sweep(self._name, model.held)
            slots.drop_downloads(self._name)

    def _count(self, size: int) -> None:
        self.unrecorded_bytes += size
