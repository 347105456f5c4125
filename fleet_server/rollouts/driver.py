"""The loop that keeps rollouts moving."""

import threading
import time

from fleet_server.fleet import Fleet
from fleet_server.rollouts import progress


class Driver:
    def __init__(self, fleet: Fleet, stopping: threading.Event) -> None:
        self._fleet, self._stopping = fleet, stopping

    def run_once(self) -> None:
        started = time.monotonic()
        with self._fleet.read() as work:
            moving = bool(progress.moving(work))
        if moving:
            with self._fleet.write() as work:
                started = time.monotonic()
                for rollout in progress.moving(work):
                    progress.advance(work, rollout)
        # A large fleet's rollouts must leave the database to its devices most of the time.
        self._stopping.wait(0.05 + 4 * (time.monotonic() - started))
