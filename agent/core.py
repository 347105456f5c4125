"""What the installer, the keeper and the link share: the device's records and its stations."""

import logging
import threading
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from agent.serving.station import Station
from agent.serving.worker import Launcher, ProcessWorker
from agent.state.journal import Journal
from agent.state.slots import Slots
from agent.state.spool import Spool
from agent.update.prover import Prover
from device_targets.errors import EdgefleetError
from ota.messages import MAX_TEXT
from ota.telemetry import Event

log = logging.getLogger("agent")


@dataclass(frozen=True)
class Settings:
    threads: int = 0
    heartbeat_seconds: float = 30
    bytes_per_second: int | None = None
    patience_seconds: float = 8  # Silence for this long means that a message was lost.
    launch: Launcher = ProcessWorker


class InterruptedWorkError(EdgefleetError):
    """The agent is stopping, or the order has changed. It says nothing about the model."""

    code = "interrupted"


class Core:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self.settings = settings
        self.stopping = threading.Event()
        # One for each thread that has something to do when the state changes.
        self.wake_link, self.wake_installer, self.wake_keeper = (
            threading.Event() for _ in range(3)
        )
        self.journal = Journal(folder, self.wake_all)
        self.slots = Slots(folder)
        self.spool = Spool(folder)
        self.stations: dict[str, Station] = {}

    @property
    def prover(self) -> Prover:
        stand_in = self.journal.state.stand_in
        return Prover(self.slots, self.settings.launch, stand_in, self.settings.threads)

    def set_stand_in(self, target: str | None) -> None:
        self.journal.change(lambda state: replace(state, stand_in=target), regardless=True)

    def station(self, name: str) -> Station:
        with self.journal.lock:
            if name not in self.stations:
                self.stations = self.stations | {name: Station(name, self.wake_keeper.set)}
            return self.stations[name]

    def wake_all(self) -> None:
        for event in (self.wake_link, self.wake_installer, self.wake_keeper):
            event.set()

    def check_running(self) -> None:
        if self.stopping.is_set():
            raise InterruptedWorkError("The agent is stopping.")

    def tell(
        self, code: str, message: str, model: str | None = None, version: str | None = None
    ) -> None:
        """Log an event, and queue it for the server."""
        log.info("%s%s", f"{model}:{version}: " if version else "", message)
        self.spool.add(Event(code, message[:MAX_TEXT], model, version))
        self.wake_link.set()

    def spool_metrics(self) -> None:
        for station in self.stations.values():
            for metrics in station.take_metrics():
                self.spool.add(metrics)
