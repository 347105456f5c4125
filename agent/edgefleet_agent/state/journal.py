"""Keeps the record of what this device was ordered to run and what it runs, and owns its lock."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from edgefleet_agent.decisions.device_state import State
from edgefleet_agent.state.record import Record

log = logging.getLogger(__name__)

T = TypeVar("T")


def state_record(folder: Path) -> Record[State]:
    return Record(folder / "state.json", State)


class Journal:
    """The device's `State`. It is immutable, so reading `state` needs no lock."""

    def __init__(self, folder: Path, on_change: Callable[[], None]) -> None:
        self._record = state_record(folder)
        self._on_change = on_change
        self._is_unsaved = False
        self._lock = threading.RLock()
        self.state = self._record.load(repair=True) or State()

    def change(self, edit: Callable[[State], State], *, even_if_unsaved: bool = False) -> None:
        """Save the edited state, and then put it in force. `edit` may raise, to change nothing.

        Leaving a bad model cannot wait for a read-only disk to recover, hence `even_if_unsaved`.
        """
        with self._lock:
            state = edit(self.state)
            if state == self.state:
                return
            try:
                self._save(state)
            except OSError as error:
                if not even_if_unsaved:
                    raise
                log.warning("Cannot save the state for now: %s", error)
                self._is_unsaved = True
            self.state = state
        self._on_change()

    def atomically(self, action: Callable[[], T]) -> T:
        """Run `action` while no other thread changes the state. It must wait for no worker."""
        with self._lock:
            return action()

    def flush(self) -> State | None:
        """Save any change that the disk refused. Returns the state if the disk now holds it."""
        with self._lock:
            if self._is_unsaved:
                with suppress(OSError):
                    self._save(self.state)
            return None if self._is_unsaved else self.state

    def _save(self, state: State) -> None:
        self._record.save(state)
        self._is_unsaved = False
