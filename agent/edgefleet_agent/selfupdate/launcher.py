"""Runs one agent after another, and goes back from any that fails. It needs no network or disk.

The base becomes the launcher at its first switch, under the same process id. A device that has
never updated its agent has none.
"""

import json
import logging
import os
import signal
import sys
import threading
import time
from contextlib import closing, suppress
from typing import NoReturn

from msgspec.structs import replace

from edgefleet_agent import logs, systemd
from edgefleet_agent.decisions.installed_agents import (
    BASE,
    InstalledAgents,
    committed,
    refused,
    reverted,
)
from edgefleet_agent.decisions.watchdog import Crashes, Watchdog
from edgefleet_agent.selfupdate import records
from edgefleet_agent.selfupdate.agent_process import AgentProcess
from edgefleet_agent.selfupdate.environment import Environment
from edgefleet_agent.selfupdate.handover import (
    Alive,
    LaunchOptions,
    Leave,
    Proven,
    Switch,
    inherited_options,
)
from edgefleet_agent.shortage import is_shortage
from edgefleet_ota.messages import Problem

MODULE = "edgefleet_agent.selfupdate.launcher"
TICK_SECONDS = 0.5

log = logging.getLogger(MODULE)


def become_launcher(options: LaunchOptions) -> NoReturn:
    _become(options, MODULE)


def start_again(options: LaunchOptions) -> NoReturn:
    """Restart the base under the same process id and sockets, so that requests only wait."""
    _become(options, "edgefleet_agent.cli", "run")


def _become(options: LaunchOptions, *words: str) -> NoReturn:
    for descriptor in options.descriptors:
        os.set_inheritable(descriptor, True)
    os.chdir("/")
    python = options.base.python
    os.execve(python, [python, "-m", *words], os.environ | options.as_variable())


class Launcher:
    def __init__(self, options: LaunchOptions, stop: threading.Event) -> None:
        self._options, self._stop, self._folder = options, stop, options.config.folder
        self._agents, self._trial = options.agents, options.trial
        self._saved: InstalledAgents | None = None
        self._crashes = Crashes()
        self._ready_by: float | None = time.monotonic() + systemd.READY_SECONDS

    def run(self) -> None:
        while not self._stop.is_set():
            match self._run_one():
                case Switch() as switch:
                    self._trial, self._crashes = switch, Crashes()
                case Leave(problem):
                    self._go_back(problem)
                case Problem() as cause if not self._stop.is_set():
                    log.warning("The agent failed. %s", cause.message)
                    on_trial = self._trial is not None
                    if problem := self._crashes.add(cause, time.monotonic(), on_trial=on_trial):
                        self._go_back(problem)

    def _run_one(self) -> Switch | Leave | Problem | None:
        release = self._trial.release if self._trial else self._agents.current
        environment = Environment(self._folder, release, self._options.base)
        options = replace(self._options, agents=self._agents, trial=self._trial)
        try:
            if not environment.is_whole():
                return Leave(Problem("damaged", "Its files on this device are damaged."))
            log.info("Starting the agent %s%s.", release.version, ", on trial" * bool(self._trial))
            child = AgentProcess(environment.python, environment.module("run"), options)
        except OSError as error:
            if not is_shortage(error):
                return Problem("crashed", f"It could not be started: {error.strerror}.")
            log.warning("The agent cannot start for now: %s.", error.strerror)
            self._stop.wait(2)
            return None
        with closing(child):
            return self._watch(child)

    def _watch(self, child: AgentProcess) -> Switch | Leave | Problem | None:
        watchdog = Watchdog(time.monotonic(), self._trial.order.limits if self._trial else None)
        while not self._stop.is_set():
            self._notify_ready(watchdog)
            systemd.notify("WATCHDOG=1")
            self._save()
            match child.receive(TICK_SECONDS):
                case Switch() | Leave() as request:
                    return request
                case Alive():
                    watchdog.feed(time.monotonic())
                case Proven() if self._trial:
                    if problem := records.why_unreadable(self._folder):
                        return Leave(problem)
                    self._commit(self._trial)
                    watchdog.trial = None
                    child.send(self._agents)
                case None if death := child.death():
                    return Problem("crashed", f"It {death}.")
                case None if problem := watchdog.overdue(time.monotonic()):
                    if problem.code == "hung":
                        child.kill()
                    return problem
        systemd.notify("STOPPING=1")
        return None

    def _notify_ready(self, watchdog: Watchdog) -> None:
        """Tell systemd once an agent answers, or before systemd would give up waiting."""
        if self._ready_by and (watchdog.answered_first or time.monotonic() > self._ready_by):
            self._ready_by = None
            systemd.notify("READY=1")

    def _commit(self, trial: Switch) -> None:
        self._set_agents(committed(self._agents, trial.release, rollback=trial.order.rollback))

    def _go_back(self, problem: Problem | None) -> None:
        agents, trial = self._agents, self._trial
        if problem and trial:
            agents = refused(agents, trial.release, problem, trial.order.attempt)
        elif problem and agents.current == BASE:
            sys.exit(f"Error: The agent cannot run, and there is no earlier one. {problem.message}")
        elif problem:
            agents = reverted(agents, problem)
        self._set_agents(agents)

    def _set_agents(self, agents: InstalledAgents) -> None:
        self._agents, self._trial, self._crashes = agents, None, Crashes()
        self._save()
        with suppress(OSError):
            records.end_trial(self._folder)

    def _save(self) -> None:
        """Save, or try again later. Leaving a bad agent cannot wait for a full disk."""
        if self._saved != self._agents:
            with suppress(OSError):
                records.agents_record(self._folder).save(self._agents)
                self._saved = self._agents


def main() -> None:
    stop, options = threading.Event(), inherited_options()
    if options is None:
        sys.exit("Error: Only the agent starts its launcher. Use `edgefleet-agent run`.")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    logs.configure(options.config)
    Launcher(options, stop).run()
    if options.as_json:
        print(json.dumps({"stopped": True}, indent=2))


if __name__ == "__main__":
    main()
