"""Which agent runs, and which it falls back to. While a launcher runs, only it changes this record.

A release on trial is not in the record. So after a power cut the old agent starts, and nothing has
to be undone or held against the release.
"""

import secrets

import msgspec
from msgspec.structs import replace

from edgefleet_ota.agent_release import BASE_VERSION, this_platform
from edgefleet_ota.formats import FORMAT
from edgefleet_ota.messages import Installed, Problem

BASE = Installed(BASE_VERSION, this_platform(), "0" * 64)
ROLLBACKS_KEPT = 4


class Rollback(msgspec.Struct, frozen=True):
    """Why a release was left. The agent that runs next reports it."""

    id: str
    version: str
    problem: Problem
    attempt: int | None = None  # Of the order, if it was on trial.


class InstalledAgents(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    base: str = ""  # The fingerprint of what the releases were layered over.
    current: Installed = BASE
    previous: Installed = BASE
    rollbacks: tuple[Rollback, ...] = msgspec.field(default=(), name="setbacks")

    @property
    def held(self) -> tuple[Installed, ...]:
        return tuple(dict.fromkeys((self.current, self.previous, BASE)))


def committed(agents: InstalledAgents, release: Installed, *, rollback: bool) -> InstalledAgents:
    return replace(agents, current=release, previous=BASE if rollback else agents.current)


def refused(
    agents: InstalledAgents, release: Installed, problem: Problem, attempt: int | None
) -> InstalledAgents:
    rollback = Rollback(secrets.token_hex(8), release.version, problem, attempt)
    return replace(agents, rollbacks=(*agents.rollbacks, rollback)[-ROLLBACKS_KEPT:])


def reverted(agents: InstalledAgents, problem: Problem) -> InstalledAgents:
    agents = refused(agents, agents.current, problem, None)
    return replace(agents, current=agents.previous, previous=BASE)


def based_on(agents: InstalledAgents, base: str) -> InstalledAgents:
    """The record under a base with this fingerprint. A new base drops every release.

    Whoever installs an agent by hand means it to run, and no release was proved over it.
    """
    if agents.base == base:
        return agents
    if agents.current != BASE:
        problem = Problem("reinstalled", "Another agent or Python was installed here by hand.")
        agents = refused(agents, agents.current, problem, None)
    return InstalledAgents(base=base, rollbacks=agents.rollbacks)
