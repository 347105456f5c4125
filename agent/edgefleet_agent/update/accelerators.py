"""Lends each accelerator that holds one model at a time to one worker.

The model that first takes one keeps it through its updates, and its record says so. A restart
therefore cannot give it to another model.
"""

import threading
from collections.abc import Callable

from edgefleet_agent.decisions import device_state
from edgefleet_agent.serving.worker import Worker
from edgefleet_agent.state.journal import Journal


class Accelerators:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._lock = journal, threading.Lock()
        self._workers: dict[str, Worker | None] = {}  # None while one loads.

    def owner(self, kind: str) -> str | None:
        return device_state.owner_of(self._journal.state, kind)

    def is_free_for(self, name: str, kind: str) -> bool:
        if self.owner(kind) not in (None, name):
            return False
        worker = self._workers.get(kind)
        return kind not in self._workers or bool(worker and worker.death())

    def load(self, name: str, kind: str, launch: Callable[[], Worker]) -> Worker | None:
        """Launches a worker of that model on the accelerator. None if it is not free."""
        with self._lock:
            if not self.is_free_for(name, kind):
                return None
            self._journal.change(
                lambda state: device_state.claimed(state, name, kind), even_if_unsaved=True
            )
            self._workers[kind] = None
        try:
            self._workers[kind] = worker = launch()
        except BaseException:
            del self._workers[kind]
            raise
        return worker
