"""What this device was told and what it runs: the one record that an update changes."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgefleet_agent.decisions.agent_orders import AgentState
from edgefleet_agent.decisions.lifecycle import ModelState
from edgefleet_agent.state.record import Record
from edgefleet_ota.assignment import Serial
from edgefleet_ota.formats import FORMAT

log = logging.getLogger(__name__)


class State(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    serial: Serial = (0, 0)  # The highest seen. No rollback lowers it.
    models: dict[str, ModelState] = {}
    agent: AgentState | None = None  # Once there has been an order about the agent itself.
    bytes_per_second: int | None = None
    benchmark_asked: int = 0
    benchmark_done: int = 0
    broker: str | None = None  # The last that worked.
    stand_in: str | None = None  # As last given to `run`, so that offline commands agree with it.
    camera_faults: tuple[tuple[str, str], ...] = ()  # Cameras and codes, as told to the server.


def state_record(folder: Path) -> Record[State]:
    return Record(folder / "state.json", State)


class Journal:
    def __init__(self, folder: Path, changed: Callable[[], None]) -> None:
        self._record = state_record(folder)
        self._changed = changed
        self._unsaved = False
        self.state = self._record.load(repair=True) or State()
        # Hold it across a change of record and the change of worker that goes with it.
        self.lock = threading.RLock()

    def change(self, edit: Callable[[State], State], *, even_if_unsaved: bool = False) -> None:
        """Save, then take effect. `even_if_unsaved` takes effect even if the disk refuses.

        Leaving a bad model cannot wait for a read-only disk to recover.
        """
        with self.lock:
            state = edit(self.state)
            if state == self.state:
                return
            try:
                self._record.save(state)
                self._unsaved = False
            except OSError as error:
                if not even_if_unsaved:
                    raise
                log.warning("Cannot save the state for now: %s", error)
                self._unsaved = True
            self.state = state
        self._changed()

    def change_model(
        self, name: str, edit: Callable[[ModelState], ModelState], *, even_if_unsaved: bool = False
    ) -> None:
        self.change(
            lambda state: replace(state, models=state.models | {name: edit(state.models[name])}),
            even_if_unsaved=regardless,
        )

    def catch_up(self) -> bool:
        """Try again to save what the disk refused. True when the disk is up to date."""
        with self.lock:
            try:
                if self._unsaved:
                    self._record.save(self.state)
                    self._unsaved = False
            except OSError:
                pass
            return not self._unsaved
