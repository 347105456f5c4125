"""Carries out one model's orders: fetch, prove beside the old release, compare, switch.

It also repairs a release that is damaged or off its accelerator, in the same way. Between
orders it gives the timer its turn.
"""

import errno
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from edgefleet_agent.decisions import install, lifecycle, timing
from edgefleet_agent.decisions.install import ShadowOutcome
from edgefleet_agent.decisions.lifecycle import Event, ModelState, Phase
from edgefleet_agent.decisions.retries import Progress, Retries
from edgefleet_agent.samples.keeper import Samples
from edgefleet_agent.serving.worker import ModelInstance
from edgefleet_agent.shortage import ShortageError
from edgefleet_agent.state.slots import Slots
from edgefleet_agent.threads import Check, InterruptedWorkError, StopFlag
from edgefleet_agent.update.comparison import Comparison, OldAnswers
from edgefleet_agent.update.controller import ModelController
from edgefleet_agent.update.downloader import Downloader
from edgefleet_agent.update.fetcher import Fetcher, UpdateSource
from edgefleet_agent.update.prover import ACCELERATOR_SECONDS, Prover, UnfitError
from edgefleet_agent.update.timer import Timer
from edgefleet_ota.errors import RejectedError, TamperedError, TransferError
from edgefleet_ota.messages import MAX_TEXT, Installed, Problem


class Installer:
    def __init__(
        self,
        model: ModelController,
        slots: Slots,
        downloader: Downloader,
        prover: Prover,
        timer: Timer,
        samples: Samples,
        stopping: StopFlag,
    ) -> None:
        self._model, self._name, self._dispatcher = model, model.name, model.dispatcher
        self._slots, self._downloader, self._prover = slots, downloader, prover
        self._timer, self._samples, self._stopping = timer, samples, stopping
        self._timings = Retries()
        self._working = threading.Lock()
        self._bundle_waits = threading.Event()
        self._started, self._retries = time.monotonic(), Retries()
        self._conversions = Retries()
        self._converted: tuple[Installed, ...] | None = ()
        self.progress = Progress()

    def run_once(self) -> None:
        """Make one try at what is due, and delete what is no longer needed."""
        with self._working:
            self._check_shadow()
            self._delete_unused()
            self._convert_if_due()
            if self._model.state.phase is Phase.FETCHING:
                self._try_if_due(self._install)
            elif self._model.has_damaged_fallback:
                self._try_if_due(self._repair_fallbacks)
            elif timing.is_due(self._model.state):
                self._time_if_due()

    def try_again_now(self) -> None:
        self._retries.reset()

    def install_bundle(self, bundle: UpdateSource) -> None:
        """Install from a bundle, ahead of any download. A faulty bundle does not fail the order."""
        self._bundle_waits.set()
        with self._working:
            self._bundle_waits.clear()
            self._check_shadow()
            state = self._model.state
            current = None if state.is_updating else state.current
            if current and not self._slots.is_whole(self._name, current):
                self._step(Event.NEEDED, self._stopping.check)
            if self._model.state.phase is Phase.FETCHING:
                self._install(bundle)

    def _try_if_due(self, work: Callable[[UpdateSource], None]) -> None:
        state, server, now = self._model.state, self._downloader.server, time.monotonic()
        subject = (state.order.attempt, server)  # A new order or connection is tried at once.
        is_paused = now < self._started + install.pause_after(state.interruptions)
        if is_paused or not self._retries.is_due(now, subject):
            return
        try:
            work(server)
        except InterruptedWorkError:
            self._downloader.wake_installers()
        except (TransferError, OSError) as error:
            if getattr(error, "errno", None) == errno.ENOSPC:  # Give the journal its room back.
                self._slots.drop_downloads(self._name)
            if message := self.progress.set_delay(problem := Problem.of(error)):
                self._model.report(problem.code, message, self._model.state.order.version)
            self._retries.add_failure(time.monotonic(), subject)

    def _time_if_due(self) -> None:
        state, server = self._model.state, self._downloader.server

        def stop() -> None:
            self._stopping.check()
            if self._bundle_waits.is_set():
                raise InterruptedWorkError(install.NEWER_ORDER)

        if self._timings.is_due(time.monotonic(), subject := (state.timing, server)):
            fetcher = partial(
                self._downloader.fetcher, self._name, state.held, server, lambda _: None
            )
            try:
                self._timer.run(self._model, fetcher, stop)
            except (TransferError, OSError):
                self._timings.add_failure(time.monotonic(), subject)

    def _repair_fallbacks(self, source: UpdateSource) -> None:
        begun = self._model.state

        def check() -> None:
            self._stopping.check()
            if self._bundle_waits.is_set() or self._model.state.order != begun.order:
                raise InterruptedWorkError(install.NEWER_ORDER)

        with self._one_try(begun):
            for installed in begun.fallbacks:
                self._fetcher(begun, source, check).fetch(installed)
        self._model.has_damaged_fallback = False

    def _install(self, source: UpdateSource) -> None:
        begun = self._model.state

        def check() -> None:
            self._stopping.check()
            if self._bundle_waits.is_set():
                raise InterruptedWorkError(install.NEWER_ORDER)
            if reason := install.why_cancelled(begun, self._model.state):
                raise InterruptedWorkError(reason)

        with self._one_try(begun):
            if (held := install.held_rollback(begun)) and self._switch_back(held, check):
                return
            try:
                self._install_best(begun, self._fetcher(begun, source, check), check)
            except (RejectedError, TamperedError) as error:
                if source.is_a_bundle and not isinstance(error, UnfitError):
                    raise
                self._model.refuse(Problem.of(error), install.candidates(begun)[0].version, check)
                self.progress.delay = None

    def _switch_back(self, held: Installed, check: Check) -> bool:
        """Roll back with no disk, network or spare memory. False if the fallback does not load."""
        old, limits = self._dispatcher.standby, self._model.state.limits
        with (
            suppress(RejectedError, TamperedError),
            self._prover.room_for_rollback(self._dispatcher, limits),
        ):
            if old is None or old.installed != held or old.worker.death():
                old, _ = self._prover.reload(self._name, held, check, ACCELERATOR_SECONDS)
            self._model.switch_back(old, check)
            return True
        return False

    def _install_best(self, begun: ModelState, fetcher: Fetcher, check: Check) -> None:
        """Install the first of the order's artifacts that can be proved here."""
        failures: dict[Installed, Problem] = {}
        comparison, reasons = Comparison(self._model, self._slots, self._samples, check), ""
        for installed in install.candidates(begun):
            self._step(Event.NEEDED, check)
            fetcher.fetch(installed)
            self.progress.delay = None
            self._step(Event.FETCHED, check)
            if begun.order_unmet or begun.wants_better_artifact:
                self._dispatcher.release_standby()  # Never three workers for one model.
            self._dispatcher.stop_retired()
            with ExitStack() as room:
                new = None
                try:
                    new, answers = self._prove(begun, installed, comparison, room, check)
                    comparison.compare_and_switch(new, reasons[:MAX_TEXT] or None, answers)
                except UnfitError as error:
                    if new and not begun.wants_better_artifact:
                        raise  # The release compares badly, whichever artifact runs it.
                    problem = Problem(error.code, f"{installed.target}: {error}")
                    failures[installed] = problem
                    reasons = " ".join(it.message for it in failures.values())
                    if installed not in self._model.state.held and error.code != ShortageError.code:
                        self._model.report(problem.code, problem.message, installed.version)
                    continue
                return
        if install.is_worth_retrying(begun, failures):
            raise ShortageError(reasons)
        raise UnfitError(Problem(next(iter(failures.values())).code, reasons))

    def _prove(
        self,
        begun: ModelState,
        installed: Installed,
        comparison: Comparison,
        room: ExitStack,
        check: Check,
    ) -> tuple[ModelInstance, OldAnswers]:
        """Prove it beside the old release or, if allowed, in its place until `room` closes."""
        artifact, limits = self._slots.artifact(self._name, installed), install.limits_for(begun)
        kind = artifact.manifest.target.exclusive_accelerator
        if kind and not self._leave_accelerator(kind, check):
            if begun.order_unmet and begun.order.shadow:
                message = f"It cannot be shadowed: {kind} holds one model at a time, and the old "
                message += "release does not run on the CPU. Leave out --min-agreement."
                raise UnfitError(Problem("accelerator_taken", message))
        else:
            try:
                new = self._prover.prove_candidate(artifact, installed, limits, check)
            except UnfitError as error:
                serving = active.installed if (active := self._dispatcher.active) else None
                writes = active is not None and active.is_generator
                if not install.may_stop_first(begun, serving, error.code, is_generator=writes):
                    raise
            else:
                return new, comparison.old_answers()
        message = "Both do not fit. The old release will stop once its answers are recorded."
        self._model.report("stopping_first", message, installed.version)
        answers = comparison.record_answers() if begun.order_unmet else OldAnswers()
        room.enter_context(self._dispatcher.unloaded())
        return self._prover.prove_candidate(artifact, installed, limits, check), answers

    def _leave_accelerator(self, kind: str, check: Check) -> bool:
        """Have the CPU serve, so that a candidate can be proved. False if the CPU cannot."""
        dispatcher = self._dispatcher
        if (old := dispatcher.active) and old.holds == kind and not old.worker.death():
            try:
                on_the_cpu = self._prover.reload_beside(self._name, old.installed, check)
            except (RejectedError, TamperedError):
                return False
            self._model.replace_worker(old, on_the_cpu)
            message = f"It serves on the CPU while the new release is tried on {kind}."
            self._model.report("handing_over", message, old.installed.version)
        if (standby := dispatcher.standby) and standby.holds == kind:
            dispatcher.release_standby()
        dispatcher.stop_retired(wait=True)
        return True

    def _check_shadow(self) -> None:
        if shadow := self._dispatcher.shadow:
            outcome = self._model.apply_verdict(shadow)
            if outcome is not ShadowOutcome.WAIT:
                shadow.close()
            if outcome in (ShadowOutcome.REFUSE, ShadowOutcome.DISCARD):
                shadow.running.worker.stop()

    def _fetcher(self, begun: ModelState, source: UpdateSource, check: Check) -> Fetcher:
        verified = (*begun.held, *filter(None, [begun.staged]))
        return self._downloader.fetcher(self._name, verified, source, self.progress.count, check)

    def _step(self, event: Event, check: Check) -> None:
        self._model.change(partial(lifecycle.step, event=event), check)

    @contextmanager
    def _one_try(self, begun: ModelState) -> Iterator[None]:
        try:
            yield
        finally:
            self._model.change(
                lambda it: lifecycle.try_ended(it, begun.order.attempt, self.progress.take_bytes()),
                even_if_unsaved=True,
            )

    def _convert_if_due(self) -> None:
        """Has what is installed follow `seal_models`. New files are fetched in the right form."""
        kept, sealed = install.artifacts_to_keep(self._model.state), self._slots.sealed
        is_able = sealed.is_able if sealed.seals_all else sealed.vault.is_open
        is_due = kept != self._converted and self._conversions.is_due(time.monotonic(), kept)
        if is_able and is_due:
            self._converted = kept if self._slots.convert(self._name, kept) else None
            if self._converted is None:
                self._conversions.add_failure(time.monotonic(), kept)

    def _delete_unused(self) -> None:
        # Until the disk has the latest record, a restart would need what the old one names.
        state = self._model.saved_state()
        if state and (state.is_updating or not self._model.has_damaged_fallback):
            self._slots.delete_all_but(self._name, install.artifacts_to_keep(state))
            if not (state.is_updating or timing.is_due(state)):
                self._slots.drop_downloads(self._name)
