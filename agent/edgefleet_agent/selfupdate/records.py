"""Keeps the device's records readable by the agent that a trial may end in."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from edgefleet_agent.state.identity import identity_record, trust_record
from edgefleet_agent.state.journal import state_record
from edgefleet_agent.state.record import Record
from edgefleet_ota.errors import RejectedError
from edgefleet_ota.messages import MAX_TEXT, Problem

log = logging.getLogger(__name__)

BEFORE = "before-trial"
_RECORDS: tuple[Callable[[Path], Record[Any]], ...] = (state_record, identity_record, trust_record)


def copy(folder: Path, to: Path) -> None:
    """By reading and writing them, so the copies are as this version would have them."""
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


def keep(folder: Path) -> None:
    copy(folder, folder / BEFORE)


def end_trial(folder: Path) -> None:
    """Put back any record that it made unreadable. The server repeats any order that is lost."""
    if not (before := folder / BEFORE).is_dir():
        return
    for record in _RECORDS:
        try:
            record(folder).load()
        except RejectedError as error:
            log.warning("Going back to a record from before the trial. %s", error)
            if (value := record(before).load()) is not None:
                record(folder).save(value)
    shutil.rmtree(before, ignore_errors=True)
