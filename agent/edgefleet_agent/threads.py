"""The agent's threads: how they repeat their work, wake each other, and stop."""

import logging
import threading
from collections.abc import Callable

from edgefleet_agent.shortage import is_shortage
from edgefleet_common.errors import EdgefleetError

log = logging.getLogger(__name__)

Check = Callable[[], None]  # Long work calls it often. It raises to cancel that work.


class InterruptedWorkError(EdgefleetError):
    """The agent is stopping, or the order has changed. It says nothing about the model."""

    code = "interrupted"


class StopFlag(threading.Event):
    """An event that is set once, when the agent begins to stop."""

    def check(self) -> None:
        if self.is_set():
            raise InterruptedWorkError("The agent is stopping.")


class Wakeup:
    """Wakes several threads, each of which clears its own event."""

    def __init__(self) -> None:
        self._events: list[threading.Event] = []

    def subscribe(self) -> threading.Event:
        self._events.append(event := threading.Event())
        return event

    def set(self) -> None:
        for event in self._events:
            event.set()


class Threads:
    """Threads that each repeat one piece of work until the agent stops."""

    def __init__(self, stopping: StopFlag) -> None:
        self.stopping = stopping
        self._threads: list[threading.Thread] = []
        self._adding = threading.Lock()

    def start(
        self,
        name: str,
        work: Callable[[], None],
        wake: threading.Event | None = None,
        period: float = 1,
        until: threading.Event | None = None,
    ) -> None:
        """Call `work` every `period` seconds and whenever `wake` is set, until `until` is."""
        arguments = (name, work, wake, period, until or self.stopping)
        thread = threading.Thread(target=self._repeat, args=arguments, name=name, daemon=True)
        thread.start()
        with self._adding:
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def join(self) -> None:
        for thread in self._threads:
            thread.join(5)

    def _repeat(
        self,
        name: str,
        work: Callable[[], None],
        wake: threading.Event | None,
        period: float,
        until: threading.Event,
    ) -> None:
        while not (self.stopping.is_set() or until.is_set()):
            if wake:
                wake.clear()
            try:
                work()
            except InterruptedWorkError:
                pass
            except Exception as error:  # A bug in one round must not end the thread.
                if is_shortage(error):
                    log.warning("The %s waits: %s", name, str(error) or "Out of memory.")
                else:
                    log.exception("The %s failed, and will try again.", name)
                self.stopping.wait(0.25 if is_shortage(error) else 5)
            if not self.stopping.is_set():
                (wake or self.stopping).wait(period)
