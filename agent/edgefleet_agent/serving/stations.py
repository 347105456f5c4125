"""The stations of all models on the device, by the model's name."""

import threading
from collections.abc import Callable, Mapping
from functools import partial

from edgefleet_agent.decisions.lifecycle import ModelState
from edgefleet_agent.serving.station import Station
from edgefleet_agent.state.journal import Journal
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.messages import Installed


class UnknownModelError(EdgefleetError):
    code = "unknown_model"


class Stations:
    def __init__(self, journal: Journal, wake_supervisors: Callable[[], None]) -> None:
        self._journal = journal
        self._adding = threading.Lock()
        self.wake_supervisors = wake_supervisors
        self.all: Mapping[str, Station] = {}  # Replaced, never changed, so readers need no lock.

    @property
    def records(self) -> Mapping[str, ModelState]:
        """What the journal says of each model."""
        return self._journal.state.models

    def get(self, name: str) -> Station:
        """A model's station, which is made on first use."""
        with self._adding:
            if name not in self.all:
                station = Station(name, self.wake_supervisors, partial(self._current, name))
                self.all = {**self.all, name: station}
            return self.all[name]

    def serving(self, name: str) -> Station:
        """The station of a model that is installed."""
        if self._current(name) is None:
            raise UnknownModelError(f"This device has no model {name[:64]!r}. See /v1/models.")
        return self.all.get(name) or self.get(name)

    def memory_bytes(self) -> int:
        """What all workers use together."""
        return sum(it.worker.memory_bytes() for each in self.all.values() for it in each.workers)

    def _current(self, name: str) -> Installed | None:
        model = self.records.get(name)
        return model.current if model else None
