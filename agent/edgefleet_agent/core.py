"""What the installer, the keeper and the link share: the device's records and its stations."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
from msgspec.structs import replace

from edgefleet_agent.config import Config
from edgefleet_agent.monitoring.feedback import Labels
from edgefleet_agent.selfupdate.handover import LauncherLink
from edgefleet_agent.serving.station import Station
from edgefleet_agent.serving.worker import Launcher, ProcessWorker
from edgefleet_agent.state.folder import make_private
from edgefleet_agent.state.journal import Journal
from edgefleet_agent.state.slots import Slots
from edgefleet_agent.state.spool import Spool
from edgefleet_agent.update.prover import Prover
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.messages import MAX_TEXT, Installed
from edgefleet_ota.telemetry import Event, Vitals
from edgefleet_targets.capabilities import Capabilities
from edgefleet_targets.probe import probe

log = logging.getLogger("edgefleet_agent")

MEMORY_SHARE = 0.9  # Of the device's memory, for models.


@dataclass(frozen=True)
class Settings:
    threads: int = 0
    heartbeat_seconds: float = 30
    bytes_per_second: int | None = None
    reply_timeout_seconds: float = 8  # Silence for this long means that a message was lost.
    memory_budget: int | None = None  # For all workers together.
    metered: bool = False
    proxy: str | None = None
    summaries: bool = True
    launch: Launcher = ProcessWorker
    probe: Callable[[str | None], Capabilities] = probe
    sensor_root: Path = Path("/sys")
    seat: LauncherLink | None = None  # Only a daemon that has a process to itself can be replaced.

    @classmethod
    def of(cls, config: Config, seat: LauncherLink | None = None) -> "Settings":
        return cls(
            threads=config.threads,
            heartbeat_seconds=config.heartbeat_seconds,
            bytes_per_second=config.bytes_per_second,
            memory_budget=config.memory_budget_bytes,
            metered=config.metered,
            proxy=config.proxy,
            summaries=config.summaries,
            seat=seat,
        )


class UnknownModelError(EdgefleetError):
    code = "unknown_model"


class InterruptedWorkError(EdgefleetError):
    """The agent is stopping, or the order has changed. It says nothing about the model."""

    code = "interrupted"


class Bell:
    """Wakes several threads, each of which clears its own event."""

    def __init__(self) -> None:
        self._events: list[threading.Event] = []

    def listen(self) -> threading.Event:
        self._events.append(event := threading.Event())
        return event

    def set(self) -> None:
        for event in self._events:
            event.set()


class Core:
    def __init__(self, folder: Path, settings: Settings) -> None:
        make_private(folder)
        self.folder, self.settings = folder, settings
        self.stopping = threading.Event()
        self.in_touch = threading.Event()  # The server has answered, and holds no order back.
        # For the threads that have something to do when the state changes.
        self.wake_link, self.wake_monitor = threading.Event(), threading.Event()
        self.wake_installer, self.wake_keeper = Bell(), Bell()
        self.to_mend: set[str] = set()  # Models whose fallback was needed, and found damaged.
        self.journal = Journal(folder, self.wake_all)
        self.slots = Slots(folder)
        self.spool = Spool(folder)
        self.stations: dict[str, Station] = {}
        self.labels = Labels(self.slots)
        self.vitals: Vitals | None = None
        most = int(psutil.virtual_memory().total * MEMORY_SHARE)
        self.memory_bytes = min(settings.memory_budget or most, most)  # For all workers together.

    @property
    def prover(self) -> Prover:
        stand_in = self.journal.state.stand_in
        workers = [it.worker for s in self.stations.values() for it in s.workers]
        room = max(0, self.memory_bytes - sum(worker.memory_bytes() for worker in workers))
        return Prover(self.slots, self.settings.launch, stand_in, self.settings.threads, room)

    def set_stand_in(self, target: str | None) -> None:
        self.journal.change(lambda state: replace(state, stand_in=target), even_if_unsaved=True)

    def station(self, name: str) -> Station:
        with self.journal.lock:
            if name not in self.stations:
                station = Station(name, self.wake_keeper.set, partial(self._current, name))
                self.stations = self.stations | {name: station}
            return self.stations[name]

    def _current(self, name: str) -> Installed | None:
        model = self.journal.state.models.get(name)
        return model.current if model else None

    def serving(self, name: str) -> Station:
        """The station of a model that is installed."""
        if self._current(name) is None:
            raise UnknownModelError(f"This device has no model {name[:64]!r}. See /v1/models.")
        return self.stations.get(name) or self.station(name)

    def wake_all(self) -> None:
        for event in (self.wake_link, self.wake_monitor, self.wake_installer, self.wake_keeper):
            event.set()

    def check_running(self) -> None:
        if self.stopping.is_set():
            raise InterruptedWorkError("The agent is stopping.")

    def tell(
        self,
        code: str,
        message: str,
        model: str | None = None,
        version: str | None = None,
        camera: str | None = None,
    ) -> None:
        """Log an event, and queue it for the server."""
        log.info("%s%s", f"{model}:{version}: " if version else "", message)
        self.spool.add(Event(code, message[:MAX_TEXT], model, version, camera))
        self.wake_link.set()

    def spool_metrics(self) -> None:
        for station in self.stations.values():
            for metrics in station.take_metrics(summaries=self.settings.summaries):
                self.spool.add(metrics)
        for feedback in self.labels.take():
            self.spool.add(feedback)
