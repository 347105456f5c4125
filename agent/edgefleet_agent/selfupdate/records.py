"""Keeps the device's records readable by whichever agent runs after a trial."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from edgefleet_agent.decisions.installed_agents import InstalledAgents
from edgefleet_agent.state.identity import identity_record, trust_record
from edgefleet_agent.state.journal import state_record
from edgefleet_agent.state.record import Record
from edgefleet_agent.state.sealing.vault import key_record
from edgefleet_ota.errors import RejectedError
from edgefleet_ota.messages import MAX_TEXT, Problem

log = logging.getLogger(__name__)

BACKUP = "before-trial"
_RECORDS: tuple[Callable[[Path], Record[Any]], ...] = (
    state_record,
    identity_record,
    trust_record,
    key_record,
)


def agents_record(folder: Path) -> Record[InstalledAgents]:
    return Record(folder / "roster.json", InstalledAgents)


def copy(folder: Path, to: Path) -> None:
    """Copy the records by reading and writing them, so the copies are in this version's form."""
    for record in _RECORDS:
        if (value := record(folder).load()) is not None:
            record(to).save(value)


def why_unreadable(folder: Path) -> Problem | None:
    try:
        for record in _RECORDS:
            record(folder).load()
    except RejectedError as error:
        message = f"It writes records that the old agent cannot read. {error}"
        return Problem("unreadable_state", message[:MAX_TEXT])
    return None


def back_up(folder: Path) -> None:
    copy(folder, folder / BACKUP)


def end_trial(folder: Path) -> None:
    """Restore any record that the trial made unreadable. The server repeats any lost order."""
    if not (before := folder / BACKUP).is_dir():
        return
    for record in _RECORDS:
        try:
            record(folder).load()
        except RejectedError as error:
            log.warning("Going back to a record from before the trial. %s", error)
            if (value := record(before).load()) is not None:
                record(folder).save(value)
    shutil.rmtree(before, ignore_errors=True)
