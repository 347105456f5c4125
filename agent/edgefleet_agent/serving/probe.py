"""Asks each idle model its known input, so that readiness means that it answers."""

import time
from contextlib import suppress

from edgefleet_agent.core import Core
from edgefleet_agent.serving.station import Station
from edgefleet_agent.serving.wire import File
from edgefleet_agent.serving.worker import CrashedError, FailedError, GoneError, Running
from edgefleet_common.errors import InputError
from edgefleet_ota.errors import TamperedError

IDLE_SECONDS = 10
IDLE_FACTOR = 200  # Times a model's usual time, so that asking takes little of a slow device.


def probe_models(core: Core) -> None:
    for station in core.stations.values():
        if (running := station.active) and not running.worker.death() and _is_due(station, running):
            core.check_running()
            _probe(core, station, running)


def _is_due(station: Station, running: Running) -> bool:
    idle = time.monotonic() - station.used_at
    is_idle = idle > max(IDLE_SECONDS, IDLE_FACTOR * station.usual_seconds)
    return station.failing is running or (is_idle and not station.is_busy(running))


def _probe(core: Core, station: Station, running: Running) -> None:
    try:
        sample = core.slots.known_input(station.name, running.installed)
        # The keeper replaces a worker that crashes or hangs.
        with suppress(CrashedError, GoneError, InputError):
            station.ask_aside(running, File(), sample)
    except TamperedError:  # It is the input that is broken, and there is nothing to judge by.
        station.failing, station.used_at = None, time.monotonic()
    except FailedError as error:
        message = f"Its worker fails its known input, and is replaced. {error.summary}"
        core.tell("worker_broken", message, station.name, running.installed.version)
        running.worker.stop()
        station.failing = None
        core.wake_keeper.set()
