"""Which agent runs, and which it falls back to. While a launcher runs, only that changes it.

A release on trial is not in it. So after a power cut the old agent starts, and nothing has to be
undone or held against the release.
"""

import secrets
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgefleet_agent.state.record import Record
from edgefleet_ota.agent_release import BASE_VERSION, this_platform
from edgefleet_ota.formats import FORMAT
from edgefleet_ota.messages import Installed, Problem

BASE = Installed(BASE_VERSION, this_platform(), "0" * 64)
SETBACKS_KEPT = 4


class Setback(msgspec.Struct, frozen=True):
    """Why a release was left. The agent that runs next reports it."""

    id: str
    version: str
    problem: Problem
    attempt: int | None = None  # Of the order, if it was on trial.


class Roster(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    base: str = ""  # The fingerprint of what the releases were layered over.
    current: Installed = BASE
    previous: Installed = BASE
    setbacks: tuple[Setback, ...] = ()

    @property
    def held(self) -> tuple[Installed, ...]:
        return tuple(dict.fromkeys((self.current, self.previous, BASE)))


def roster_record(folder: Path) -> Record[Roster]:
    return Record(folder / "roster.json", Roster)


def committed(roster: Roster, release: Installed, *, rollback: bool) -> Roster:
    if not rollback:
        return replace(roster, current=release, previous=roster.current)
    return replace(roster, current=release, previous=BASE)


def refused(roster: Roster, release: Installed, problem: Problem, attempt: int | None) -> Roster:
    setback = Setback(secrets.token_hex(8), release.version, problem, attempt)
    return replace(roster, setbacks=(*roster.setbacks, setback)[-SETBACKS_KEPT:])


def reverted(roster: Roster, problem: Problem) -> Roster:
    roster = refused(roster, roster.current, problem, None)
    return replace(roster, current=roster.previous, previous=BASE)


def based_on(roster: Roster, base: str) -> Roster:
    """Whoever installs an agent by hand means it to run, and no release was proved over it."""
    if roster.base == base:
        return roster
    if roster.current != BASE:
        problem = Problem("reinstalled", "Another agent or Python was installed here by hand.")
        roster = refused(roster, roster.current, problem, None)
    return Roster(base=base, setbacks=roster.setbacks)
