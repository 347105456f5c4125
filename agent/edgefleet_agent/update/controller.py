"""Changes one model's record and its workers together, under the journal's lock.

Slow work, such as loading a worker, is done before calling here. So each step first checks that
what the work was based on still holds. The record is always written before the workers change.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from msgspec.structs import replace

from edgefleet_agent.decisions import install, lifecycle
from edgefleet_agent.decisions.device_state import State, recorded_status
from edgefleet_agent.decisions.health import Health
from edgefleet_agent.decisions.install import ShadowOutcome
from edgefleet_agent.decisions.lifecycle import ModelState
from edgefleet_agent.serving.dispatcher import Dispatcher
from edgefleet_agent.serving.shadow import Shadow
from edgefleet_agent.serving.worker import ModelInstance
from edgefleet_agent.state.events import Events
from edgefleet_agent.state.journal import Journal
from edgefleet_agent.threads import Check
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.messages import MAX_TEXT, Agreement, Installed, ModelStatus, Problem

P = ParamSpec("P")
T = TypeVar("T")


def _atomic(
    step: Callable[Concatenate["ModelController", P], T],
) -> Callable[Concatenate["ModelController", P], T]:
    @wraps(step)
    def run(self: "ModelController", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._journal.atomically(lambda: step(self, *args, **kwargs))

    return run


class ModelController:
    def __init__(
        self,
        dispatcher: Dispatcher,
        journal: Journal,
        events: Events,
        wake_link: Callable[[], None],
    ) -> None:
        self.name, self.dispatcher = dispatcher.name, dispatcher
        self._journal, self._events, self._wake_link = journal, events, wake_link
        self.has_damaged_fallback = False  # Found when one was needed. The installer repairs it.

    @property
    def state(self) -> ModelState:
        return self._journal.state.models[self.name]

    def saved_state(self) -> ModelState | None:
        """The record, or None while the disk holds an older one."""
        saved = self._journal.flush()
        return saved.models[self.name] if saved else None

    def report(self, code: str, message: str, version: str | None) -> None:
        self._events.report(code, message, self.name, version)

    def change(
        self,
        edit: Callable[[ModelState], ModelState],
        check: Check = lambda: None,
        *,
        even_if_unsaved: bool = False,
    ) -> None:
        """Change the record alone, unless `check` raises."""

        def edit_device(state: State) -> State:
            check()
            return replace(state, models=state.models | {self.name: edit(state.models[self.name])})

        self._journal.change(edit_device, even_if_unsaved=even_if_unsaved)

    @_atomic
    def status(self) -> ModelStatus:
        """The model's status, by what really answers."""
        model, dispatcher = self.state, self.dispatcher
        status = recorded_status(model)
        if (shadow := dispatcher.shadow) and not model.wants_better_artifact:
            status = replace(status, agreement=shadow.verdict.agreement)
        if outage := dispatcher.outage:
            return replace(status, serving=None, fallback=outage[:MAX_TEXT])
        if dispatcher.is_slow_to_load:
            return replace(status, fallback="It does not answer: its worker is still loading.")
        if (active := dispatcher.active) is None:
            return status
        reason = " ".join(filter(None, (model.fallback_reason, active.fallback_reason)))
        if model.current and active.installed != model.current:
            reason = f"{model.current.version} cannot be loaded."
        status = replace(status, serving=active.installed, fallback=reason[:MAX_TEXT] or None)
        return replace(status, execution=active.worker.loaded.execution)

    # The installer's steps.

    @_atomic
    def switch(
        self,
        new: ModelInstance,
        fallback_reason: str | None,
        agreement: Agreement | None,
        check: Check,
    ) -> None:
        """Let a proven worker serve. After a power cut, the record says that it is on trial."""
        self.change(
            lambda model: lifecycle.switched(
                lifecycle.compared(model, agreement), new.installed, fallback_reason, new.threads
            ),
            check,
        )
        self._serve(new, fallback_reason)

    @_atomic
    def switch_back(self, old: ModelInstance, check: Check) -> None:
        """Carry out an ordered rollback to a fallback, even with a full disk."""
        try:
            check()
        except BaseException:
            self.dispatcher.retire(old)
            raise
        self.change(lambda it: lifecycle.switched_back(it, old.installed), even_if_unsaved=True)
        self._serve(old, None)

    @_atomic
    def start_shadow(self, shadow: Shadow, check: Check) -> None:
        new = shadow.running.installed
        self.change(lambda model: lifecycle.shadowing(model, new), check)
        self.dispatcher.shadow = shadow
        self.report("shadowing", "It is being compared on live inputs.", new.version)

    @_atomic
    def apply_verdict(self, shadow: Shadow) -> ShadowOutcome:
        """Switch to a shadow, refuse it, or let it go on. The caller closes one that has ended."""
        verdict = shadow.verdict
        fault, agreement = verdict.fault, verdict.agreement
        outcome = install.shadow_outcome(
            self.state, fault, passed=verdict.passed, old_loads=not self.dispatcher.outage
        )
        if outcome is ShadowOutcome.SWITCH:
            self.switch(shadow.running, shadow.fallback_reason, agreement, lambda: None)
        elif outcome is ShadowOutcome.REFUSE and fault:
            self.change(lambda it: lifecycle.compared(it, agreement), even_if_unsaved=True)
            self.refuse(fault, shadow.running.installed.version)
        if outcome is not ShadowOutcome.WAIT:
            self.dispatcher.shadow = None
        return outcome

    @_atomic
    def refuse(self, problem: Problem, version: str, check: Check = lambda: None) -> None:
        """Give up what the installer has tried. The release that serves goes on."""
        is_a_move = self.state.wants_better_artifact
        self.change(lambda it: lifecycle.failed(it, problem), check, even_if_unsaved=True)
        if is_a_move:
            self.report("fallback", problem.message, version)
        else:
            self.report(problem.code, f"Refused. {problem.message}", version)

    def _serve(self, new: ModelInstance, fallback_reason: str | None) -> None:
        model, dispatcher, installed = self.state, self.dispatcher, new.installed
        dispatcher.limits, dispatcher.on_trial = model.limits, model.untried
        is_a_fallback = (old := dispatcher.active) is not None and old.installed in model.fallbacks
        dispatcher.place(new, keep_standby=model.untried and is_a_fallback)
        execution = new.worker.loaded.execution
        where = f"{execution.runtime} ({execution.processor}{', standing in' * execution.stand_in})"
        self.report("switched", f"Serving {installed.target} on {where}.", installed.version)
        for reason in filter(None, (fallback_reason, new.fallback_reason)):
            self.report("fallback", reason, installed.version)

    # The supervisor's steps.

    @_atomic
    def sync_dispatcher(self) -> tuple[ModelState, Health, ModelInstance | None]:
        """Bring the dispatcher into line with the record. Returns the record, health and worker."""
        model, dispatcher = self.state, self.dispatcher
        if (standby := dispatcher.standby) and standby.installed not in model.fallbacks:
            dispatcher.release_standby()  # It was withdrawn.
        dispatcher.limits, dispatcher.on_trial = model.limits, model.untried
        return model, dispatcher.health(), dispatcher.active

    @_atomic
    def unload_if_removed(self) -> None:
        if self.state.current is None:
            self.dispatcher.empty()
            self.has_damaged_fallback = False

    @_atomic
    def commit(self, installed: Installed) -> None:
        """End the trial of this release, unless another has replaced it."""
        if self.state.current == installed:
            self.change(lifecycle.committed, even_if_unsaved=True)
            self.dispatcher.release_standby()
            self.dispatcher.forget_health()
            self.report("committed", "It passed its trial.", installed.version)

    @_atomic
    def roll_back(self, begun: ModelState, old: ModelInstance, problem: Problem) -> None:
        if self.state.held != begun.held:
            self.dispatcher.retire(old)
            raise EdgefleetError(f"{self.name} changed meanwhile. Look again before you repeat.")
        self.change(
            lambda model: lifecycle.rolled_back(model, old.installed, problem), even_if_unsaved=True
        )
        self.dispatcher.limits = self.state.limits
        self.dispatcher.place(old)

    @_atomic
    def replace_worker(self, old: ModelInstance | None, new: ModelInstance) -> bool:
        """Make `new` the active worker. False if `old` has been replaced already."""
        if self.dispatcher.active is not old:
            self.dispatcher.retire(new)
            return False
        self.dispatcher.place(new)
        self._wake_link()
        return True

    @_atomic
    def replace_standby(
        self, begun: ModelState, old: ModelInstance | None, new: ModelInstance | None
    ) -> None:
        model = self.state
        if (model.held, model.phase, self.dispatcher.standby) == (begun.held, begun.phase, old):
            self.dispatcher.set_standby(new)
        elif new:
            self.dispatcher.retire(new)

    @_atomic
    def nothing_loads(self, dead: ModelInstance | None, reason: str, *, report: bool) -> None:
        """Fail requests at once and ask for a repair, unless the installer has just made one."""
        if self.dispatcher.active is dead:
            self.dispatcher.mark_unavailable(reason)
            self.request_repair([reason] if report else [])

    @_atomic
    def nothing_starts(self, dead: ModelInstance | None, reason: str) -> None:
        """Fail requests at once during a long shortage, unless a standby answers them."""
        if self.dispatcher.active is dead and not self.dispatcher.is_ready:
            self.dispatcher.mark_unavailable(reason)

    @_atomic
    def repair_if_on_fallback(self) -> None:
        if (active := self.dispatcher.active) and active.installed != self.state.current:
            self.request_repair([])

    def request_repair(self, reasons: Iterable[str]) -> None:
        """Have the installer repair the current release. A new order cancels the request."""
        if (current := self.state.current) and (message := " ".join(reasons)):
            self.report("fallback", message, current.version)
        on_the_cpu = (active := self.dispatcher.active) and active.fallback_reason
        # A repair would only put it back on the accelerator that kills it.
        if not (on_the_cpu and self.dispatcher.health().keeps_crashing):
            self.change(lifecycle.repair_needed, even_if_unsaved=True)
