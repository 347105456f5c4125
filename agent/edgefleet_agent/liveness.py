"""Tells systemd or the launcher that the agent is ready and alive, only while its models answer.

A model that is being loaded, or that cannot be loaded, holds nothing back for long. A restart would
not repair it, and would stop the other models.
"""

import socket
import time
from collections.abc import Callable

from edgefleet_agent import systemd
from edgefleet_agent.decisions.watchdog import ALIVE_SECONDS
from edgefleet_agent.selfupdate.handover import Alive, LauncherLink
from edgefleet_agent.serving.dispatcher import Dispatchers

CHECK_SECONDS = 0.25
ANSWER_SECONDS = 30


class LivenessReporter:
    def __init__(
        self,
        dispatchers: Dispatchers,
        read_statuses: Callable[[], object],
        address: tuple[str, int],
        launcher: LauncherLink,
    ) -> None:
        self._dispatchers, self._read_statuses = dispatchers, read_statuses
        self._address, self._launcher = address, launcher
        self._period = systemd.watchdog_seconds() or ALIVE_SECONDS
        self._started = self._due = time.monotonic()
        self._has_said_ready = False

    def run_once(self) -> None:
        now = time.monotonic()
        is_starting = not self._has_said_ready and now - self._started < systemd.READY_SECONDS
        if now < self._due or not self._models_answer(is_starting) or not self._api_answers():
            return
        self._read_statuses()  # It blocks if a stuck thread holds the journal's lock.
        if not self._has_said_ready:
            systemd.notify("READY=1")
        systemd.notify("WATCHDOG=1")
        self._launcher.send(Alive())
        self._has_said_ready, self._due = True, now + self._period

    def _models_answer(self, is_starting: bool) -> bool:
        for name, model in self._dispatchers.records.items():
            dispatcher = self._dispatchers.get(name)
            is_loading = dispatcher.is_unloaded or dispatcher.loading_since is not None
            is_excused = dispatcher.outage or (is_loading and not is_starting)
            if model.current and not (dispatcher.is_ready or is_excused):
                return False
        return True

    def _api_answers(self) -> bool:
        with socket.create_connection(self._address, ANSWER_SECONDS) as link:
            link.sendall(
                b"GET /v2/health/live HTTP/1.1\r\nHost: agent\r\nConnection: close\r\n\r\n"
            )
            return link.recv(16).startswith(b"HTTP/1.1 200")
