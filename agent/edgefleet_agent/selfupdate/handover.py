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
ALIVE_SECONDS = 30
MAX_MESSAGE_BYTES = 64 * 1024


class Base(msgspec.Struct, frozen=True):
    python: str
    sites: tuple[str, ...]  # Where its packages are.
    fingerprint: str

    @classmethod
    def here(cls) -> "Base":
        """Only the base itself may ask."""
        own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        sites = tuple(it for it in sys.path if it in (*own, *site.getsitepackages()))
        fingerprint = f"{version('edgefleet')} {sys.implementation.cache_tag} {ENTRY_POINTS}"
        return cls(sys.executable, sites, fingerprint)


class Alive(msgspec.Struct, frozen=True, tag="alive"):
    """The local API and the models answer."""


class Switch(msgspec.Struct, frozen=True, tag="switch"):
    """Stop me, and put this release on trial."""

    release: Installed
    order: Order
    models: tuple[str, ...]  # Those that answer now, and so must afterwards.


class Proven(msgspec.Struct, frozen=True, tag="proven"):
    """I have passed my trial. The launcher answers with the new agents."""


class Leave(msgspec.Struct, frozen=True, tag="leave"):
    """Stop me, and go back. Without a problem, a trial was only called off."""

    problem: Problem | None


Word = Alive | Switch | Proven | Leave


class LaunchOptions(msgspec.Struct, frozen=True, kw_only=True):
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
    """The agent's end."""

    def __init__(self, options: LaunchOptions, stop: threading.Event) -> None:
        self.options, self.agents, self.trial = options, options.agents, options.trial
        self.parting: Switch | Leave | None = None
        self._stop = stop
        self._link = None if options.link is None else socket.socket(fileno=os.dup(options.link))

    def say(self, word: Word) -> None:
        if self._link:
            with suppress(ConnectionError):  # The launcher is already stopping us.
                self._link.send(msgspec.json.encode(word))

    def part(self, word: Switch | Leave) -> None:
        self.parting = word
        self.say(word)
        if not self._link:
            self._stop.set()

    def claim_proven(self) -> InstalledAgents | None:
        """None if the launcher disagrees. It is then stopping us."""
        assert self._link
        self.say(Proven())
        with suppress(ConnectionError):
            if data := self._link.recv(MAX_MESSAGE_BYTES):
                return decode(data, InstalledAgents, "roster")
        self.parting = Leave(None)
        return None
