"""Carries out the agent's own orders, up to the switch and from the end of the trial."""

import errno
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from edgefleet_agent.core import Core, InterruptedWorkError
from edgefleet_agent.decisions import agent_orders
from edgefleet_agent.decisions.agent_orders import AgentState
from edgefleet_agent.decisions.installed_agents import (
    BASE,
    InstalledAgents,
    agents_record,
    reverted,
)
from edgefleet_agent.selfupdate import steps
from edgefleet_agent.selfupdate.handover import LauncherLink, Leave, Switch
from edgefleet_agent.selfupdate.rehearsal import clear_stage, rehearse
from edgefleet_agent.update.installer import Check, pause_after
from edgefleet_agent.update.sources import Downloader
from edgefleet_agent.update.supervisor import NothingEarlierError
from edgefleet_ota.assignment import Order
from edgefleet_ota.errors import RejectedError, TamperedError, TransferError, UnsupportedError
from edgefleet_ota.manifest import AGENT
from edgefleet_ota.messages import Installed, ModelStatus, Problem
from edgefleet_ota.mqtt import retry_delay


class Updater:
    def __init__(self, core: Core, supplier: Downloader) -> None:
        self._core, self._supplier, self.seat = core, supplier, core.settings.seat
        self._started = time.monotonic()
        self._failures, self._retry = 0, (Order(0), 0.0)  # What failed, and when to try it again.
        self._proving = False
        self._delay: Problem | None = None
        self._unrecorded_bytes = 0
        self._swept: object = None

    @property
    def is_able(self) -> bool:
        return self.seat is not None and self.seat.options.config.self_update

    @property
    def agents(self) -> InstalledAgents:
        return (
            self.seat.agents
            if self.seat
            else agents_record(self._core.folder).load() or InstalledAgents()
        )

    @property
    def _state(self) -> AgentState:
        return self._core.journal.state.agent or AgentState()

    def status(self) -> ModelStatus | None:
        """None until there has been an order."""
        if self._core.journal.state.agent is None:
            return None
        proving = self._proving or bool(self.seat and self.seat.trial)
        status = agent_orders.describe(self._state, self.agents, proving=proving)
        received = status.bytes_received + self._unrecorded_bytes
        delay = self._delay if status.phase == "fetching" else None
        return replace(status, bytes_received=received, delay=delay)

    def take_in_setbacks(self) -> None:
        agents = self.agents
        if agents.current != BASE:  # It must say what runs, even if its journal was lost.
            self._change(lambda state: state)
        for it in agents.rollbacks:
            if it.id not in self._state.heard:
                self._change(partial(agent_orders.set_back, rollback=it, agents=agents))
                message = f"Went back to the agent {agents.current.version}. {it.problem.message}"
                self._core.tell("rolled_back", message, AGENT, it.version)

    def revert(self, problem: Problem) -> Installed:
        """Go back to the agent before this one, with no trial and no network."""
        seat, agents = self.seat, self.agents
        if seat and seat.trial:
            seat.part(Leave(problem))
            return agents.current
        if agents.current == BASE:
            raise NothingEarlierError("This is the agent that was installed by hand.")
        if seat:
            seat.part(Leave(problem))
        else:
            agents_record(self._core.folder).save(reverted(agents, problem))
        return agents.previous

    def run_once(self) -> None:
        seat = self.seat
        if (seat and seat.parting) or self._core.journal.state.agent is None:
            return
        state, agents = self._state, self.agents
        if seat and seat.trial:
            self._end_trial(seat, seat.trial)
        elif seat and agents.current.version in state.withdrawn:
            seat.part(Leave(Problem("withdrawn", "It was withdrawn.")))
        elif (release := state.wanted(agents)) is None:
            if self._swept != (situation := (state, agents)):
                self._swept = situation
                self._sweep(agents)
        elif self._is_due(state):
            self._try(release, state.order)

    def _end_trial(self, seat: LauncherLink, trial: Switch) -> None:
        if not self._core.in_touch.is_set():
            return
        if self._state.wanted(seat.agents) != trial.release:
            seat.part(Leave(None))
        elif agents := seat.claim_proven():
            with self._core.journal.lock:
                seat.agents, seat.trial = agents, None
            message = "The agent started, passed its known answers and reconnected."
            self._core.tell("committed", message, AGENT, trial.release.version)

    def _is_due(self, state: AgentState) -> bool:
        now, (failed, when) = time.monotonic(), self._retry
        rested = now >= self._started + pause_after(state.tries)
        return self._core.in_touch.is_set() and rested and (failed != state.order or now >= when)

    def _try(self, release: Installed, order: Order) -> None:
        def check() -> None:
            self._core.check_running()
            if self._state.order != order:
                raise InterruptedWorkError("A newer order took over.")

        try:
            self._install(release, order, check)
        except (RejectedError, TamperedError) as error:
            problem = Problem.of(error)
            with self._core.journal.lock:
                check()
                self._change(partial(replace, failure=problem))
            self._core.tell(problem.code, f"Refused. {problem.message}", AGENT, release.version)
        except (TransferError, OSError) as error:
            self._put_off(error, order)
        finally:
            self._proving = bool(self.seat and self.seat.parting)
            self._record_bytes(order)

    def _install(self, release: Installed, order: Order, check: Check) -> None:
        core, seat = self._core, self.seat
        if seat is None or not self.is_able:
            raise UnsupportedError("This agent is set not to update itself.")
        supply = self._supplier.metered(self._supplier.online, self._count, check)
        environment = steps.install(core, self._supplier.keystore, seat, release, supply)
        self._record_bytes(order)
        self._proving, self._delay = True, None
        self._change(lambda state: replace(state, tries=state.tries + 1))
        if not (order.rollback and release in seat.agents.held):  # That must need no spare memory.
            rehearse(core, environment, order.limits.load_seconds, check)
        steps.switch(core, seat, release, order, check)

    def _put_off(self, error: Exception, order: Order) -> None:
        if getattr(error, "errno", None) == errno.ENOSPC:  # Give the journal its room back.
            self._sweep(self.agents)
        self._failures = self._failures + 1 if order == self._retry[0] else 0
        self._retry = order, time.monotonic() + retry_delay(self._failures, 2, 300)
        before, self._delay = self._delay, (problem := Problem.of(error))
        if before is None or before.code != problem.code:
            message = f"The update waits. {problem.message}"
            self._core.tell(problem.code, message, AGENT, order.version)

    def _sweep(self, agents: InstalledAgents) -> None:
        # Until the disk has caught up, a restart would need what the old agents names.
        saved = agents_record(self._core.folder).load() or agents
        self._core.slots.sweep(AGENT, {*agents.held, *saved.held})
        self._core.slots.drop_downloads(AGENT)
        clear_stage(self._core)

    def _count(self, size: int) -> None:
        self._unrecorded_bytes += size

    def _record_bytes(self, order: Order) -> None:
        with self._core.journal.lock:
            size, self._unrecorded_bytes = self._unrecorded_bytes, 0
            if self._state.order.attempt == order.attempt:
                self._change(lambda it: replace(it, bytes_received=it.bytes_received + size))

    def _change(self, edit: Callable[[AgentState], AgentState]) -> None:
        self._core.journal.change(
            lambda state: replace(state, agent=edit(state.agent or AgentState())),
            even_if_unsaved=True,
        )
