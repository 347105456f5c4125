"""The last step of an install: compares a proven worker with the release that serves."""

import dataclasses
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from edgefleet_agent.decisions import install, lifecycle
from edgefleet_agent.samples.keeper import Samples
from edgefleet_agent.serving.call import Reply, Served
from edgefleet_agent.serving.shadow import Shadow
from edgefleet_agent.serving.shadow_rules import FOR_A_MOVE, Evidence, shadow_rules
from edgefleet_agent.serving.wire import BeginComparison, with_predictions
from edgefleet_agent.serving.worker import ModelInstance, WorkerGoneError
from edgefleet_agent.state.slots import Slots
from edgefleet_agent.threads import Check
from edgefleet_agent.update.controller import ModelController
from edgefleet_agent.update.prover import UnfitError
from edgefleet_agent.update.site_test import OldAnswer, SiteTest
from edgefleet_common.errors import InputError, ModelError
from edgefleet_ota.comparison import FEWEST_SAMPLES
from edgefleet_ota.errors import TamperedError
from edgefleet_ota.messages import Problem

# An order that waits for no traffic still samples the inputs that are flowing, within these.
SAMPLE_SECONDS, SAMPLE_INPUTS, FLOWING_SECONDS = 10, 50, 1


class OldAnswers(NamedTuple):
    """The answers of the release that serves."""

    recent: Iterable[Served] = ()
    on_site: Iterable[OldAnswer] = ()  # To the device's labelled samples.


class Comparison:
    def __init__(
        self, model: ModelController, slots: Slots, samples: Samples, check: Check
    ) -> None:
        self._model, self._dispatcher = model, model.dispatcher
        self._slots, self._samples, self._check = slots, samples, check
        self._site_test = SiteTest(samples, model.dispatcher, check)

    def compare_and_switch(
        self, new: ModelInstance, fallback_reason: str | None, answers: OldAnswers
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

    def old_answers(self) -> OldAnswers:
        """They are asked for as they are read."""
        return OldAnswers(self._recent_answers(), self._site_test.old_answers())

    def record_answers(self) -> OldAnswers:
        """Collect the old release's answers before it stops. It waits as long as a shadow would."""
        state = self._model.state
        rules = shadow_rules(state.order, state.current.version) if state.current else None
        if rules is None:
            return OldAnswers()
        on_site = list(self._site_test.old_answers())
        if rules.floor is None:
            return OldAnswers((), on_site)
        recent, deadline = self._dispatcher.recent, time.monotonic() + SAMPLE_SECONDS
        with recent.recording():
            while not (recent.has(rules.needed or FEWEST_SAMPLES) or self._dispatcher.outage):
                if not (rules.needed or self._inputs_flow(deadline)):
                    break
                self._check()
                time.sleep(0.05)
            return OldAnswers(list(self._recent_answers()), on_site)

    def _recent_answers(self) -> Iterator[Served]:
        """Ask the old release its recent inputs again, so that serving need keep no answers."""
        for given in self._dispatcher.recent.inputs():
            with suppress(InputError, ModelError, WorkerGoneError):
                if old := self._dispatcher.active:
                    request = with_predictions(given.request)
                    answer, body = self._dispatcher.ask_uncounted(old, request, given.data)
                    reply = Reply(given.id, old.installed, answer, body)
                    yield Served(self._model.name, given.camera, request, given.data, reply)

    def _compare(
        self, new: ModelInstance, fallback_reason: str | None, answers: OldAnswers
    ) -> Shadow | None:
        """Compare on all that needs no waiting. None if there is nothing to compare with."""
        dispatcher, state, name = self._dispatcher, self._model.state, self._model.name
        old = install.baseline(state, new.installed, old_loads=not dispatcher.outage)
        if old is None:
            return None
        is_a_move = state.wants_better_artifact
        if (rules := FOR_A_MOVE if is_a_move else shadow_rules(state.order, old.version)) is None:
            return None
        rules = dataclasses.replace(rules, has_truths=not new.is_generator)
        if dispatcher.is_unloaded:  # No live input can come, so what was recorded is all there is.
            rules = dataclasses.replace(rules, needed=0)
        folder, seconds = str(self._slots.folder(name, old)), state.order.limits.request_seconds
        try:
            self._slots.check_description(name, old)
            if rules.tests_samples:
                rules = rules.after(self._site_test.run(old, new, answers.on_site, seconds))
            meet = BeginComparison(
                folder, old.target, rules.judge, rules.vouched, rules.strict, rules.accept_size
            )
            is_alive = not new.worker.death()
            fault = new.worker.ask(meet, b"", 8 * seconds)[0].fault if is_alive else None
        except TamperedError:  # The new release is then the way to repair it.
            return None
        except (InputError, ModelError, WorkerGoneError) as error:
            message = f"It failed on the old release's known inputs. {error}"
            fault = Problem("crashed", message[:500])
        on_disagreement = self._samples.collector.offer_disagreement
        shadow = Shadow(new, fallback_reason, rules, dispatcher.recent, seconds, on_disagreement)
        shadow.seen = Evidence(fault=(fault := fault or rules.on_site.fault))
        if not fault and rules.floor is not None and not rules.strict:
            for served in answers.recent:
                self._check()
                shadow.compare(served)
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
