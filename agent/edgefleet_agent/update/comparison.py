"""The last step of an install: compares a proven worker with the release that serves."""

import dataclasses
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from edgefleet_agent.decisions import install, lifecycle
from edgefleet_agent.serving.shadow import RecentInput, Shadow
from edgefleet_agent.serving.shadow_rules import Evidence, shadow_rules
from edgefleet_agent.serving.wire import BeginComparison, with_predictions
from edgefleet_agent.serving.worker import ModelInstance, WorkerGoneError
from edgefleet_agent.state.slots import Slots
from edgefleet_agent.threads import Check
from edgefleet_agent.update.controller import ModelController
from edgefleet_agent.update.prover import UnfitError
from edgefleet_common.errors import InputError, ModelError
from edgefleet_ota.comparison import FEWEST_SAMPLES
from edgefleet_ota.errors import TamperedError
from edgefleet_ota.messages import Problem

# An order that waits for no traffic still samples the inputs that are flowing, within these.
SAMPLE_SECONDS, SAMPLE_INPUTS, FLOWING_SECONDS = 10, 50, 1

Answered = tuple[RecentInput, bytes]  # An input, with the old release's predictions.


class Comparison:
    def __init__(self, model: ModelController, slots: Slots, check: Check) -> None:
        self._model, self._dispatcher, self._slots, self._check = (
            model,
            model.dispatcher,
            slots,
            check,
        )

    def compare_and_switch(
        self, new: ModelInstance, fallback_reason: str | None, answers: Iterable[Answered]
    ) -> None:
        """Let `new` serve, or leave it as a shadow if the verdict needs more live inputs.

        Raises UnfitError if it compares badly. After any error, its worker is stopped.
        """
        self._dispatcher.candidate = new
        try:
            shadow = self._compare(new, fallback_reason, answers)
            if shadow is None:
                self._model.switch(new, fallback_reason, None, self._check)
            elif (verdict := shadow.verdict).fault:
                self._model.change(
                    lambda model: lifecycle.compared(model, verdict.agreement),
                    self._check,
                    even_if_unsaved=True,
                )
                raise UnfitError(verdict.fault)
            elif verdict.passed:
                self._model.switch(new, fallback_reason, verdict.agreement, self._check)
            else:
                self._model.start_shadow(shadow, self._check)
        except BaseException:
            if new not in self._dispatcher.workers:
                new.worker.stop()
            raise
        finally:
            self._dispatcher.candidate = None

    def recent_answers(self) -> Iterator[Answered]:
        """Ask the old release its recent inputs again, so that serving need keep no answers."""
        for given in self._dispatcher.recent.inputs():
            with suppress(InputError, ModelError, WorkerGoneError):
                if old := self._dispatcher.active:
                    asked = given._replace(request=with_predictions(given.request))
                    answer, body = self._dispatcher.ask_uncounted(old, asked.request, asked.data)
                    yield asked, answer.predictions or bytes(body)

    def record_answers(self) -> list[Answered]:
        """Collect the old release's answers before it stops. It waits as long as a shadow would."""
        state = self._model.state
        rules = shadow_rules(state.order, state.current.version) if state.current else None
        if rules is None or rules.floor is None:
            return []
        recent, deadline = self._dispatcher.recent, time.monotonic() + SAMPLE_SECONDS
        with recent.recording():
            while not (recent.has(rules.needed or FEWEST_SAMPLES) or self._dispatcher.outage):
                if not (rules.needed or self._inputs_flow(deadline)):
                    break
                self._check()
                time.sleep(0.05)
            return list(self.recent_answers())

    def _compare(
        self, new: ModelInstance, fallback_reason: str | None, answers: Iterable[Answered]
    ) -> Shadow | None:
        """Compare on all that needs no waiting. None if there is nothing to compare with."""
        dispatcher, state, name = self._dispatcher, self._model.state, self._model.name
        old = install.baseline(state, new.installed, old_loads=not dispatcher.outage)
        if old is None or (rules := shadow_rules(state.order, old.version)) is None:
            return None
        if dispatcher.is_unloaded:  # No live input can come, so what was recorded is all there is.
            rules = dataclasses.replace(rules, needed=0)
        folder, seconds = str(self._slots.folder(name, old)), state.order.limits.request_seconds
        meet = BeginComparison(folder, old.target, rules.judge, rules.vouched, rules.strict)
        try:
            self._slots.check_description(name, old)
            fault = new.worker.ask(meet, b"", 8 * seconds)[0].fault
        except TamperedError:  # The new release is then the way to repair it.
            return None
        except (InputError, ModelError, WorkerGoneError) as error:
            message = f"It failed on the old release's known inputs. {error}"
            fault = Problem("crashed", message[:500])
        shadow = Shadow(new, fallback_reason, rules, dispatcher.recent, seconds)
        shadow.seen = Evidence(fault=fault)
        if not fault and rules.floor is not None and not rules.strict:
            for given, predictions in answers:
                self._check()
                shadow.compare(given, predictions)
            if (
                not (rules.needed or dispatcher.is_unloaded)
                and shadow.seen.offered < FEWEST_SAMPLES
            ):
                self._sample_live_inputs(shadow)
        return shadow

    def _sample_live_inputs(self, shadow: Shadow) -> None:
        deadline, self._dispatcher.shadow = time.monotonic() + SAMPLE_SECONDS, shadow
        try:
            while self._inputs_flow(deadline) and shadow.seen.offered < SAMPLE_INPUTS:
                self._check()
                time.sleep(0.05)
        finally:
            self._dispatcher.shadow = None
            shadow.close()

    def _inputs_flow(self, deadline: float) -> bool:
        return time.monotonic() < min(deadline, self._dispatcher.recent.asked_at + FLOWING_SECONDS)
