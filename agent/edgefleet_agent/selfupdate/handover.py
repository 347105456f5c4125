"""What one agent hands to the next, and what an agent and its launcher say to each other.

The lock and the listening sockets stay open from the first agent to the last. So nothing else can
take the folder during a switch, and a request waits instead of being refused.
"""

import os
import site
import socket
import sys
import threading
from contextlib import suppress
from importlib.metadata import version

import msgspec

from edgefleet_agent.config import Config
from edgefleet_agent.decisions.installed_agents import InstalledAgents
from edgefleet_ota.agent_release import ENTRY_POINTS
from edgefleet_ota.assignment import Order
from edgefleet_ota.formats import FORMAT, decode
from edgefleet_ota.messages import Installed, Problem

VARIABLE = "EDGEFLEET_LAUNCH"
MAX_MESSAGE_BYTES = 64 * 1024


class Base(msgspec.Struct, frozen=True):
    """The agent that was installed by hand."""

    python: str
    sites: tuple[str, ...]  # Where its packages are.
    fingerprint: str
    can_unseal: bool = False

    @classmethod
    def here(cls) -> "Base":
        """Describe the running Python. Only the base itself may call this."""
        own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        sites = tuple(it for it in sys.path if it in (*own, *site.getsitepackages()))
        fingerprint = f"{version('edgefleet')} {sys.implementation.cache_tag} {ENTRY_POINTS}"
        return cls(sys.executable, sites, fingerprint, can_unseal=True)


class Alive(msgspec.Struct, frozen=True, tag="alive"):
    """The local API and the models answer."""


class Switch(msgspec.Struct, frozen=True, tag="switch"):
    """Asks the launcher to stop this agent, and put a release on trial."""

    release: Installed
    order: Order
    models: tuple[str, ...]  # Those that answer now, and so must afterwards.


class Proven(msgspec.Struct, frozen=True, tag="proven"):
    """Says that the agent has passed its trial. The launcher answers with the installed agents."""


class Leave(msgspec.Struct, frozen=True, tag="leave"):
    """Asks the launcher to go back. Without a problem, it only ends any trial and restarts."""

    problem: Problem | None


Message = Alive | Switch | Proven | Leave


class LaunchOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What an agent or a launcher is started with."""

    format: int = FORMAT
    config: Config  # As the base read it, so that a later edit is not blamed on a release.
    base: Base
    agents: InstalledAgents = msgspec.field(name="roster")
    lock: int  # This and the next two are open files.
    listeners: tuple[int, ...]
    link: int | None = None  # To the launcher. The base needs none until its first switch.
    trial: Switch | None = None
    as_json: bool = False

    @property
    def descriptors(self) -> tuple[int, ...]:
        return (self.lock, *self.listeners, *([] if self.link is None else [self.link]))

    def as_variable(self) -> dict[str, str]:
        return {VARIABLE: msgspec.json.encode(self).decode()}


def inherited_options() -> LaunchOptions | None:
    text = os.environ.pop(VARIABLE, None)
    return decode(text.encode(), LaunchOptions, "launcher's options") if text else None


class LauncherLink:
    """The agent's end of its connection to the launcher. The base has none until it switches."""

    def __init__(self, options: LaunchOptions, stop: threading.Event) -> None:
        self.options, self.agents, self.trial = options, options.agents, options.trial
        self.exit_request: Switch | Leave | None = None
        self._stop = stop
        self._link = None if options.link is None else socket.socket(fileno=os.dup(options.link))

    def send(self, message: Message) -> None:
        if self._link:
            with suppress(ConnectionError):  # The launcher is already stopping us.
                self._link.send(msgspec.json.encode(message))

    def request_exit(self, request: Switch | Leave) -> None:
        self.exit_request = request
        self.send(request)
        if not self._link:
            self._stop.set()

    def commit_trial(self) -> bool:
        """Ask the launcher to keep this agent. False if it refuses, and is then stopping us."""
        assert self._link
        self.send(Proven())
        with suppress(ConnectionError):
            if data := self._link.recv(MAX_MESSAGE_BYTES):
                self.agents = decode(data, InstalledAgents, "launcher's answer")
                self.trial = None  # Last, so no status shows the trial over and the old agent.
                return True
        self.exit_request = Leave(None)
        return False
