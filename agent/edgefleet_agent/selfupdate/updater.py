"""Carries out orders about the agent itself, up to the switch and from the end of the trial."""

import errno
import shutil
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from edgefleet_agent.decisions import agent_orders
from edgefleet_agent.decisions.agent_orders import AgentState
from edgefleet_agent.decisions.device_state import State
from edgefleet_agent.decisions.health import withdrawal
from edgefleet_agent.decisions.install import NEWER_ORDER, pause_after
from edgefleet_agent.decisions.installed_agents import BASE, InstalledAgents, reverted
from edgefleet_agent.decisions.retries import Progress, Retries
from edgefleet_agent.selfupdate import records
from edgefleet_agent.selfupdate.environment import Environment, all_can_unseal
from edgefleet_agent.selfupdate.handover import Base, LauncherLink, Leave, Switch
from edgefleet_agent.selfupdate.records import agents_record
from edgefleet_agent.selfupdate.rehearsal import Rehearsal
from edgefleet_agent.state.events import Events
from edgefleet_agent.state.journal import Journal
from edgefleet_agent.state.sealing.vault import Vault
from edgefleet_agent.state.slots import Slots
from edgefleet_agent.threads import Check, InterruptedWorkError, StopFlag
from edgefleet_agent.update.downloader import Downloader
from edgefleet_agent.update.supervisor import NothingEarlierError
from edgefleet_ota.assignment import Order
from edgefleet_ota.errors import RejectedError, TamperedError, TransferError, UnsupportedError
from edgefleet_ota.manifest import AGENT
from edgefleet_ota.messages import Installed, ModelStatus, Problem


class AgentUpdater:
    def __init__(
        self,
        folder: Path,
        journal: Journal,
        events: Events,
        downloader: Downloader,
        rehearsal: Rehearsal,
        launcher: LauncherLink | None,
        in_sync: threading.Event,
        stopping: StopFlag,
        vault: Vault,
    ) -> None:
        self._vault = vault
        self._folder, self._slots, self._journal = folder, Slots(folder), journal
        self._events, self._downloader, self._rehearsal = events, downloader, rehearsal
        self._launcher, self._in_sync, self._stopping = launcher, in_sync, stopping
        self._started, self._retries, self._progress = time.monotonic(), Retries(), Progress()
        self._is_proving = False
        self._cleaned_for: object = None
        self._can_unseal: dict[InstalledAgents, bool] = {}

    @property
    def is_enabled(self) -> bool:
        return self._launcher is not None and self._launcher.options.config.self_update

    @property
    def is_switching(self) -> bool:
        """Whether another agent may follow this one on the same sockets."""
        return bool(self._launcher and (self._launcher.exit_request or self._launcher.trial))

    @property
    def is_busy(self) -> bool:
        """Whether another agent is being tried, on a copy of the records or in this one's place."""
        return self._is_proving or self.is_switching

    @property
    def _agents(self) -> InstalledAgents:
        if self._launcher:
            return self._launcher.agents
        return agents_record(self._folder).load() or InstalledAgents()

    @property
    def _state(self) -> AgentState:
        return self._journal.state.agent or AgentState()

    def status(self) -> ModelStatus | None:
        """The agent's own status. None until there has been an order about it."""
        if self._journal.state.agent is None:
            return None
        # The trial is read before the agents, because a commit changes them in the other order.
        proving = self._is_proving or bool(self._launcher and self._launcher.trial)
        status = agent_orders.agent_status(self._state, self._agents, proving=proving)
        return self._progress.added_to(status)

    def all_can_unseal(self) -> bool:
        if (agents := self._agents) not in self._can_unseal:
            base = self._launcher.options.base if self._launcher else Base.here()
            self._can_unseal = {agents: all_can_unseal(self._folder, agents, base)}
        return self._can_unseal[agents]

    def delete_copies(self) -> None:
        """Deletes any copies of the records that a power cut has left."""
        if not self.is_busy:
            self._rehearsal.delete_folder()
            shutil.rmtree(self._folder / records.BACKUP, ignore_errors=True)

    def report_rollbacks(self) -> None:
        """Record and report what the launcher has rolled back since an agent last ran."""
        agents = self._agents
        if agents.current != BASE:  # It must say what runs, even if its journal was lost.
            self._change(lambda state: state)
        for it in agents.rollbacks:
            if it.id not in self._state.reported:
                self._change(partial(agent_orders.rolled_back, rollback=it, agents=agents))
                message = f"Went back to the agent {agents.current.version}. {it.problem.message}"
                self._events.report("rolled_back", message, AGENT, it.version)

    def roll_back(self, problem: Problem) -> Installed:
        """Go back to the agent before this one, with no trial and no network."""
        launcher, agents = self._launcher, self._agents
        if launcher and launcher.trial:
            launcher.request_exit(Leave(problem))
            return agents.current
        if agents.current == BASE:
            raise NothingEarlierError("This is the agent that was installed by hand.")
        if launcher:
            launcher.request_exit(Leave(problem))
        else:
            agents_record(self._folder).save(reverted(agents, problem))
        return agents.previous

    def run_once(self) -> None:
        launcher = self._launcher
        if (launcher and launcher.exit_request) or self._journal.state.agent is None:
            return
        state, agents = self._state, self._agents
        if launcher and launcher.trial:
            self._end_trial(launcher, launcher.trial)
        elif launcher and agents.current.version in state.withdrawn:
            launcher.request_exit(Leave(withdrawal(agents.current)))
        elif (release := state.wanted(agents)) is None:
            if self._cleaned_for != (state, agents):
                self._cleaned_for = (state, agents)
                self._delete_unused(agents)
        elif self._is_due(state, time.monotonic()):
            self._try(release, state.order)

    def _end_trial(self, launcher: LauncherLink, trial: Switch) -> None:
        if not self._in_sync.is_set():
            return
        if self._state.wanted(launcher.agents) != trial.release:
            launcher.request_exit(Leave(None))
        elif launcher.commit_trial():
            message = "The agent started, passed its known answers and reconnected."
            self._events.report("committed", message, AGENT, trial.release.version)

    def _is_due(self, state: AgentState, now: float) -> bool:
        is_paused = now < self._started + pause_after(state.tries)
        return self._in_sync.is_set() and not is_paused and self._retries.is_due(now, state.order)

    def _try(self, release: Installed, order: Order) -> None:
        def check() -> None:
            self._stopping.check()
            if self._state.order != order:
                raise InterruptedWorkError(NEWER_ORDER)

        try:
            self._install(release, order, check)
        except (RejectedError, TamperedError) as error:
            problem = Problem.of(error)
            self._change(partial(replace, failure=problem), check)
            self._events.report(problem.code, f"Refused. {problem.message}", AGENT, release.version)
        except (TransferError, OSError) as error:
            if getattr(error, "errno", None) == errno.ENOSPC:  # Give the journal its room back.
                self._delete_unused(self._agents)
            self._retries.add_failure(time.monotonic(), order)
            if message := self._progress.set_delay(problem := Problem.of(error)):
                self._events.report(problem.code, message, AGENT, order.version)
        finally:
            self._is_proving = bool(self._launcher and self._launcher.exit_request)
            self._record_bytes(order)

    def _install(self, release: Installed, order: Order, check: Check) -> None:
        if (launcher := self._launcher) is None or not self.is_enabled:
            raise UnsupportedError("This agent is set not to update itself.")
        environment = Environment(self._folder, release, launcher.options.base)
        is_held = release in launcher.agents.held
        if not (is_held and environment.is_whole()):
            held, server = (
                [it for it in launcher.agents.held if it != BASE],
                self._downloader.server,
            )
            self._downloader.fetcher(AGENT, held, server, self._progress.count, check).fetch(
                release
            )
            folder = self._slots.folder(AGENT, release)
            environment.build([folder / it.path for it in self._slots.files(AGENT, release)])
        self._record_bytes(order)
        self._is_proving, self._progress.delay = True, None
        self._change(lambda state: replace(state, tries=state.tries + 1))
        if self._vault.has_key and not environment.can_unseal:  # None is made from here on.
            raise UnsupportedError("This device is sealed to its TPM, which that agent cannot use.")
        if not (order.rollback and is_held):  # Going back must need no spare memory.
            self._rehearsal.run(environment, order.limits.load_seconds, check)
        switch = Switch(release, order, tuple(self._rehearsal.working_models()))
        self._journal.atomically(partial(self._switch, launcher, switch, check))

    def _switch(self, launcher: LauncherLink, switch: Switch, check: Check) -> None:
        check()
        if not self._in_sync.is_set():
            raise TransferError("It switches only while it can reach the server.")
        try:
            records.back_up(self._folder)
        except OSError:
            if not switch.order.rollback:  # Going back must not need a disk.
                raise
        self._events.report("switching", "The agent restarts.", AGENT, switch.release.version)
        launcher.request_exit(switch)

    def _delete_unused(self, agents: InstalledAgents) -> None:
        # Until the disk has the latest record, a restart would need what the old one names.
        saved = agents_record(self._folder).load() or agents
        self._slots.delete_all_but(AGENT, {*agents.held, *saved.held})
        self._slots.drop_downloads(AGENT)
        self._rehearsal.delete_folder()

    def _record_bytes(self, order: Order) -> None:
        def add(state: AgentState) -> AgentState:
            total = state.bytes_received + self._progress.take_bytes()
            is_in_force = state.order.attempt == order.attempt
            return replace(state, bytes_received=total) if is_in_force else state

        self._change(add)

    def _change(
        self, edit: Callable[[AgentState], AgentState], check: Check = lambda: None
    ) -> None:
        def edit_device(state: State) -> State:
            check()
            return replace(state, agent=edit(state.agent or AgentState()))

        self._journal.change(edit_device, even_if_unsaved=True)
